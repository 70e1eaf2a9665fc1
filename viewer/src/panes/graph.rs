//! The graph: moving about in it, and choosing in it.

use super::camera::Camera;
use super::graph_paint::{Colouring, Picture};
use crate::explorer::Explorer;
use crate::job::{Job, Pool, Same};
use crate::keys::Command;
use crate::theme::{palette, phase_mark, regular, strong};
use crate::widgets::{Ink, choice, named, notice, tab, tail};
use egui::{Align, CursorIcon, Frame, Layout, Panel, Pos2, Rect, Sense, StrokeKind, Ui, Vec2, vec2};
use gradtape_debugger::Run;
use gradtape_debugger::graph::{Item, Member, Scene, Sheet, View};
use gradtape_debugger::timeline::nearest_retained;
use gradtape_debugger::words::grouped;
use gradtape_recorder::format::EventId;
use std::sync::Arc;

/// Below this, boxes are too small to be worth a click.
const LEAST_USEFUL_ZOOM: f32 = 0.3;
const MINIMAP: Vec2 = vec2(96.0, 240.0);

type Laid = (Arc<Sheet>, Scene);

#[derive(Default)]
pub struct GraphPane {
    camera: Camera,
    colouring: Colouring,
    layouts: Job<(Same<Sheet>, View), Laid>,
    laid: Option<Arc<Laid>>,
    retained: Job<(Same<Run>, u32, EventId), [Option<usize>; 2]>,
    is_current: bool,
    /// The change of selection that the camera last went to.
    followed: Option<u64>,
    /// A group that was opened or closed, and where its top was on the screen, so that it stays there.
    anchor: Option<(Member, Vec2)>,
}

fn top_of(item: &Item) -> Pos2 {
    Pos2::from(item.corner) + vec2(item.size[0] / 2.0, 0.0)
}

impl GraphPane {
    /// Whether the latest frame showed the layout that was asked for.
    pub fn is_current(&self) -> bool {
        self.is_current
    }

    pub fn obey(&mut self, command: Command, explorer: &mut Explorer) {
        let camera = &mut self.camera;
        match command {
            Command::Fit => self.laid.iter().for_each(|laid| camera.fit(laid.1.size)),
            Command::Zoom(inwards) => {
                camera.glide_to(camera.centre, camera.zoom * if inwards { 1.3 } else { 1.0 / 1.3 })
            }
            Command::Collapse => {
                explorer.view.open.clear();
                explorer.reveal(false);
                self.followed = None;
            }
            _ => {}
        }
    }

    fn bar(&mut self, ui: &mut Ui, explorer: &mut Explorer) {
        let colours = palette(ui);
        ui.with_layout(Layout::right_to_left(Align::Center), |ui| {
            ui.spacing_mut().item_spacing.x = 2.0;
            ui.spacing_mut().button_padding = vec2(7.0, 2.0);
            let is_wide = ui.available_width() > 600.0;
            for (text, command) in [("Fit", Command::Fit), ("Collapse", Command::Collapse)] {
                if tab(ui, false, text).clicked() {
                    self.obey(command, explorer);
                }
            }
            if is_wide {
                ui.add(egui::Separator::default().spacing(12.0).shrink(8.0));
                let colourings = [(Colouring::Memory, "Bytes"), (Colouring::Magnitude, "Magnitude")];
                choice(ui, &mut self.colouring, &[colourings[0], colourings[1], (Colouring::Health, "Health")]);
            }
            let Some(selection) = &explorer.selection else { return };
            let (mut line, site) = (ui.available_rect_before_wrap(), selection.sheet.site(selection.row));
            let (painter, colour) = (ui.painter(), colours.phase(site.phase));
            Ink(regular(9.0), colour).left(painter, &mut line, phase_mark(site.phase));
            Ink(strong(12.0), colour).left(painter, &mut line, site.phase.name());
            let module = tail(site.place.module.as_deref().unwrap_or(""), (line.width() / 6.8) as usize);
            Ink(regular(12.0), colours.dim).left(painter, &mut line, &module);
        });
    }

    /// Once a new layout is there, keeps the group that was clicked in place, or brings the selection into view.
    fn track(&mut self, scene: &Scene, is_new: bool, explorer: &Explorer) {
        let (camera, followed) = (&mut self.camera, self.followed.replace(explorer.moves));
        if let Some((member, offset)) = self.anchor.take_if(|_| is_new)
            && let Some(item) = scene.items.iter().find(|item| item.member == member)
        {
            return camera.jump_to(top_of(item) - offset / camera.zoom, camera.zoom);
        }
        let selected = explorer.selection.as_ref().and_then(|selection| scene.item_of(selection.row));
        let Some(item) = selected.map(|item| &scene.items[item]).filter(|_| followed != Some(explorer.moves)) else {
            return;
        };
        let rect = Rect::from_min_size(item.corner.into(), item.size.into());
        let zoom = match followed {
            None => (camera.screen.height() / 760.0).clamp(0.9, 1.15),
            Some(_) => camera.zoom.max(2.0 * LEAST_USEFUL_ZOOM),
        };
        // Centred, but with no empty room above or below the scene.
        let half = camera.screen.height() / zoom / 2.0 - 24.0;
        let y = match scene.size[1] {
            whole if whole <= 2.0 * half => whole / 2.0,
            whole => rect.center().y.clamp(half, whole - half),
        };
        let centre = Pos2::new(rect.center().x, y);
        if is_new || followed.is_none() {
            camera.jump_to(centre, zoom);
        } else if zoom != camera.zoom || !camera.visible().shrink(30.0).contains_rect(rect) {
            camera.glide_to(centre, zoom);
        }
    }

    /// Returns the item under the pointer.
    fn interact(&mut self, ui: &Ui, pool: &Pool, (sheet, scene): &Laid, explorer: &mut Explorer) -> Option<usize> {
        let (camera, mut hovered) = (self.camera, None);
        for (index, item) in scene.items.iter().enumerate().filter(|_| camera.zoom >= LEAST_USEFUL_ZOOM) {
            let rect = camera.rect(item.corner, if item.is_open { [item.size[0], 24.0] } else { item.size });
            if !rect.intersects(camera.screen) {
                continue;
            }
            let group = sheet.group(item.member);
            let verb = if item.is_open {
                "Close"
            } else if group.is_some() {
                "Open"
            } else {
                "Node"
            };
            let response = ui.interact(rect.intersect(camera.screen), ui.scope_id().with(item.member), Sense::click());
            let response = named(response, || format!("{verb} {}", item.title));
            hovered = if response.hovered() { Some(index) } else { hovered };
            let response = response.on_hover_cursor(CursorIcon::PointingHand);
            if !response.on_hover_text(format!("{}\n{}", item.title, item.subtitle)).clicked() {
                continue;
            }
            pool.unsettle();
            let Some(group) = group else {
                explorer.go_on(sheet.rank, sheet.row(sheet.rows_of(item.member).start).id);
                continue;
            };
            if !explorer.view.open.remove(&group.key) {
                explorer.view.open.insert(group.key);
            }
            self.anchor = Some((item.member, (top_of(item) - camera.centre) * camera.zoom));
        }
        hovered
    }

    /// A tall scene is squeezed, so that the map keeps a width to point at.
    fn minimap(&mut self, ui: &Ui, picture: &Picture) {
        let (colours, camera) = (palette(ui), &mut self.camera);
        let whole = Rect::from_min_size(Pos2::ZERO, picture.scene.size.into());
        if camera.visible().contains_rect(whole) || camera.screen.width() < 5.0 * MINIMAP.x {
            return;
        }
        let size = MINIMAP.min(camera.screen.size() * vec2(0.1, 0.35));
        let frame = Rect::from_min_size(camera.screen.max - size - Vec2::splat(12.0), size);
        let map = egui::emath::RectTransform::from_to(whole, frame.shrink(6.0));
        ui.painter().rect(frame, 6.0, colours.panel, (1.0, colours.border), StrokeKind::Inside);
        let painter = ui.painter_at(frame.shrink(1.0));
        picture.miniature(&painter, &map);
        let seen = map.transform_rect(camera.visible()).intersect(frame.shrink(2.0));
        painter.rect(seen, 2.0, colours.accent.gamma_multiply(0.12), (1.0, colours.accent), StrokeKind::Inside);
        let response = ui.interact(frame, ui.scope_id().with("minimap"), Sense::click_and_drag());
        if let Some(pointer) = named(response, || "Minimap".to_owned()).interact_pointer_pos() {
            camera.jump_to(map.inverse().transform_pos_clamped(pointer), camera.zoom);
        }
    }

    /// In place of a step whose ops were rotated out or lost.
    fn gone(&mut self, ui: &mut Ui, pool: &Pool, explorer: &mut Explorer) {
        let (source, event) = (explorer.source(), explorer.event);
        let (steps, taken) = (&source.rank().steps, source.clone());
        let step = grouped(steps.step_of(event));
        notice(ui, &format!("The trace has the loss, gradient norm and memory of step {step}, but not its ops."));
        let key = (Same::as_(&source.run), explorer.rank, event);
        let Some(nearest) = self.retained.want(pool, key, move |_| nearest_retained(taken.rank(), event)) else {
            return;
        };
        ui.vertical_centered(|ui| {
            for &pass in nearest.iter().flatten() {
                if ui.link(format!("Go to step {}, which has them", grouped(steps.passes()[pass].step))).clicked() {
                    explorer.go_to_pass(explorer.rank, pass);
                }
            }
        });
    }

    pub fn show(&mut self, ui: &mut Ui, pool: &Pool, explorer: &mut Explorer) {
        let bar = Frame::new().inner_margin(vec2(12.0, 0.0));
        Panel::top("graph bar").frame(bar).exact_size(34.0).resizable(false).show(ui, |ui| self.bar(ui, explorer));
        let Some(selection) = explorer.selection.clone() else {
            let is_gone = explorer.moves > 0 && !explorer.is_loading();
            return if is_gone { self.gone(ui, pool, explorer) } else { notice(ui, "Reading the step…") };
        };
        let (sheet, view) = (Arc::clone(&selection.sheet), explorer.view.clone());
        let fresh = self.layouts.want(pool, (Same::as_(&sheet), view.clone()), move |_| {
            let scene = Scene::new(&sheet, &view);
            (sheet, scene)
        });
        let (screen, canvas) = ui.allocate_exact_size(ui.available_size(), Sense::click_and_drag());
        (self.camera.screen, self.is_current) = (screen, fresh.is_some() && !explorer.is_loading());
        if let Some(fresh) = fresh {
            let is_new = self.laid.replace(Arc::clone(&fresh)).is_none_or(|old| !Arc::ptr_eq(&old, &fresh));
            self.track(&fresh.1, is_new, explorer);
        }
        let Some(laid) = self.laid.clone() else { return };
        self.camera.steer(ui, &named(canvas, || "Graph canvas".to_owned()), pool);
        let picture = Picture {
            sheet: &laid.0,
            scene: &laid.1,
            camera: self.camera,
            colours: palette(ui),
            colouring: self.colouring,
            selected: Arc::ptr_eq(&laid.0, &selection.sheet).then_some(selection.row),
            cause: explorer.cause().and_then(|op| laid.0.row_of(op)),
            flag: explorer.flag,
            hovered: self.interact(ui, pool, &laid, explorer),
        };
        picture.paint(&ui.painter_at(screen));
        self.minimap(ui, &picture);
    }
}
