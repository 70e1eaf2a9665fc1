//! Drawing egui's triangles on the CPU, so that a screenshot needs no display and no graphics driver.

use crate::{Options, Viewer, theme};
use egui::epaint::{ImageData, Primitive, Vertex};
use egui::{Color32, ColorImage, Pos2, RawInput, Rect, TextureFilter, TextureId, TexturesDelta, pos2, vec2};
use gradtape_debugger::{Output, STAMP};
use std::collections::HashMap;
use std::time::Duration;

/// Panels and scroll areas take a few frames to find their sizes.
const SETTLED_FRAMES: usize = 4;
/// A larger picture shows the same window in more detail.
const WIDEST_WINDOW: f32 = 1920.0;

type Rgba = [f32; 4];

struct Texture {
    image: ColorImage,
    is_smooth: bool,
}

fn rgba(colour: Color32) -> Rgba {
    colour.to_array().map(|channel| f32::from(channel) / 255.0)
}

fn weighted<const N: usize>(colours: [Rgba; N], weights: [f32; N]) -> Rgba {
    let mut sum = [0.0; 4];
    for at in 0..N {
        for channel in 0..4 {
            sum[channel] += colours[at][channel] * weights[at];
        }
    }
    sum
}

impl Texture {
    fn sample(&self, uv: Pos2) -> Rgba {
        let [width, height] = self.image.resolution();
        let texel = |x: f32, y: f32| rgba(self.image[((x as usize).min(width - 1), (y as usize).min(height - 1))]);
        let (x, y) = (uv.x * width as f32, uv.y * height as f32);
        if !self.is_smooth {
            return texel(x, y);
        }
        let (left, top) = ((x - 0.5).floor(), (y - 0.5).floor());
        let (right, down) = (x - 0.5 - left, y - 0.5 - top);
        weighted(
            [texel(left, top), texel(left + 1.0, top), texel(left, top + 1.0), texel(left + 1.0, top + 1.0)],
            [(1.0 - right) * (1.0 - down), right * (1.0 - down), (1.0 - right) * down, right * down],
        )
    }
}

fn apply(textures: &mut HashMap<TextureId, Texture>, delta: &mut TexturesDelta) {
    for (id, change) in delta.set.iter().flat_map(|(id, changes)| changes.iter().map(move |change| (*id, change))) {
        let ImageData::Color(image) = &change.image;
        match (change.pos, textures.get_mut(&id)) {
            (Some([left, top]), Some(whole)) => {
                for (at, &pixel) in image.pixels().iter().enumerate() {
                    whole.image[(left + at % image.width(), top + at / image.width())] = pixel;
                }
            }
            _ => {
                let is_smooth = change.options.magnification == TextureFilter::Linear;
                textures.insert(id, Texture { image: (**image).clone(), is_smooth });
            }
        }
    }
    textures.retain(|id, _| !delta.free.contains(id));
    delta.clear();
}

struct Canvas {
    width: usize,
    pixels: Vec<Rgba>,
}

impl Canvas {
    /// A pixel on an edge that two triangles share goes to just one, as on a GPU, so that nothing blends twice.
    fn triangle(&mut self, mut corners: [Vertex; 3], texture: &Texture, clip: Rect) {
        corners.sort_by(|a, b| a.pos.y.total_cmp(&b.pos.y).then(a.pos.x.total_cmp(&b.pos.x)));
        let [a, b, c] = corners.map(|corner| corner.pos);
        let cross = |from: Pos2, to: Pos2, at: Pos2| (to - from).x * (at - from).y - (to - from).y * (at - from).x;
        let area = cross(a, b, c);
        if area.abs() < 1e-6 {
            return;
        }
        let colours = corners.map(|corner| rgba(corner.color));
        let plain = corners.iter().all(|corner| corner.uv == corners[0].uv).then(|| texture.sample(corners[0].uv));
        let is_flat = plain.is_some() && colours.iter().all(|colour| *colour == colours[0]);
        let shade = |at: Pos2| {
            let weights = [cross(b, c, at) / area, cross(c, a, at) / area, cross(a, b, at) / area];
            let uv = || (0..3).fold(Pos2::ZERO, |sum, corner| sum + corners[corner].uv.to_vec2() * weights[corner]);
            let (tint, texel) = (weighted(colours, weights), plain.unwrap_or_else(|| texture.sample(uv())));
            [tint[0] * texel[0], tint[1] * texel[1], tint[2] * texel[2], tint[3] * texel[3]]
        };
        let flat = is_flat.then(|| shade(a));
        let covered = |from: f32, to: f32| (from - 0.5).ceil() as usize..(to - 0.5).ceil() as usize;
        for row in covered(a.y.max(clip.top()), c.y.min(clip.bottom())) {
            let y = row as f32 + 0.5;
            let x_on = |from: Pos2, to: Pos2| from.x + (to.x - from.x) * (y - from.y) / (to.y - from.y);
            let (long, short) = (x_on(a, c), if y < b.y { x_on(a, b) } else { x_on(b, c) });
            for column in covered(long.min(short).max(clip.left()), long.max(short).min(clip.right())) {
                let over = flat.unwrap_or_else(|| shade(pos2(column as f32 + 0.5, y)));
                let pixel = &mut self.pixels[row * self.width + column];
                *pixel = weighted([over, *pixel], [1.0, 1.0 - over[3]]);
            }
        }
    }
}

/// Writes a PNG of the window as it stands once all that it shows has been computed.
pub fn screenshot(options: Options, size: [u32; 2], destination: &Output) -> Result<(), String> {
    let (context, mut textures) = (egui::Context::default(), HashMap::new());
    let mut viewer = Viewer::new(Options { settings: None, ..options }).still();
    let whole = Rect::from_min_size(Pos2::ZERO, vec2(size[0] as f32, size[1] as f32));
    let scale = (whole.width() / WIDEST_WINDOW).max(1.0);
    let (mut settled, mut shapes) = (0, Vec::new());
    for frame in 0u32.. {
        let mut input = RawInput { screen_rect: Some(whole / scale), time: Some(frame.into()), ..RawInput::default() };
        input.viewports.entry(input.viewport_id).or_default().native_pixels_per_point = Some(scale);
        let mut output = context.run_ui(input, |ui| viewer.show(ui));
        apply(&mut textures, &mut output.textures_delta);
        settled = if viewer.is_busy() { 0 } else { settled + 1 };
        if settled == SETTLED_FRAMES {
            shapes = output.shapes;
            break;
        } else if settled == 0 {
            std::thread::sleep(Duration::from_millis(25));
        }
    }
    if let Some(problem) = viewer.problem() {
        return Err(problem.to_owned());
    }
    let mut canvas = Canvas { width: size[0] as usize, pixels: vec![[0.0; 4]; size[0] as usize * size[1] as usize] };
    for clipped in context.tessellate(shapes, scale) {
        let Primitive::Mesh(mesh) = &clipped.primitive else { continue };
        let Some(texture) = textures.get(&mesh.texture_id) else { continue };
        for indices in mesh.indices.as_chunks::<3>().0 {
            let corners =
                indices.map(|index| mesh.vertices[index as usize]).map(|it| Vertex { pos: it.pos * scale, ..it });
            canvas.triangle(corners, texture, (clipped.clip_rect * scale).intersect(whole));
        }
    }
    let to_bytes = |pixel: &Rgba| [pixel[0], pixel[1], pixel[2]].map(|channel| (channel * 255.0 + 0.5) as u8);
    let write = |file: &mut dyn std::io::Write| {
        let mut encoder = png::Encoder::new(&mut *file, size[0], size[1]);
        encoder.set_color(png::ColorType::Rgb);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&Vec::from_iter(canvas.pixels.iter().flat_map(to_bytes)))?;
        writer.finish()?;
        // After the picture's end, since a text inside it has a checksum that filling in the stamp would break.
        file.write_all(STAMP.as_bytes())
    };
    destination.write(write).map_err(|error| error.to_string())
}

/// Two reels, one of which has gone wrong.
pub(crate) fn icon() -> egui::IconData {
    const SIDE: u32 = 64;
    let [ground, first, second] = theme::icon_colours();
    let pixel = |at: u32| {
        let at = pos2((at % SIDE) as f32 + 0.5, (at / SIDE) as f32 + 0.5);
        let ring = |x: f32| 3.5 - (at.distance(pos2(x, 32.0)) - 9.0).abs();
        let inside = 12.5 - Rect::from_min_max(pos2(12.0, 18.0), pos2(52.0, 46.0)).distance_to_pos(at);
        let colour = theme::mix(theme::mix(ground, first, ring(18.0)), second, ring(46.0));
        [colour.r(), colour.g(), colour.b(), (inside * 255.0) as u8]
    };
    egui::IconData { rgba: (0..SIDE * SIDE).flat_map(pixel).collect(), width: SIDE, height: SIDE }
}
