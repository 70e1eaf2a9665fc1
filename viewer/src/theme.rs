//! Colours and type.

use egui::{Color32, CornerRadius, FontData, FontDefinitions, FontFamily, FontId, Stroke, TextStyle, Theme, vec2};
use gradtape_debugger::graph::Health;
use gradtape_debugger::memory::Kind;
use gradtape_debugger::words::Tone;
use gradtape_recorder::format::Phase;
use std::sync::{Arc, LazyLock};

pub struct Palette {
    pub canvas: Color32,
    pub panel: Color32,
    pub card: Color32,
    pub raised: Color32,
    pub border: Color32,
    pub wire: Color32,
    pub text: Color32,
    pub dim: Color32,
    pub accent: Color32,
    pub good: Color32,
    /// A NaN, an error, and the path of a failure.
    pub bad: Color32,
    /// An Inf, and a warning.
    pub warning: Color32,
    phases: [Color32; 3],
    kinds: [Color32; 6],
}

const fn rgb(hex: u32) -> Color32 {
    Color32::from_rgb((hex >> 16) as u8, (hex >> 8) as u8, hex as u8)
}

static DARK: Palette = Palette {
    canvas: rgb(0x0e1016),
    panel: rgb(0x151821),
    card: rgb(0x1c202c),
    raised: rgb(0x272d3d),
    border: rgb(0x2b3142),
    wire: rgb(0x566079),
    text: rgb(0xe2e6ef),
    dim: rgb(0x929bb0),
    accent: rgb(0x74aaff),
    good: rgb(0x56cf98),
    bad: rgb(0xff6577),
    warning: rgb(0xffb057),
    phases: [rgb(0x5c9cf5), rgb(0xb18cf7), rgb(0x3ec6b8)],
    kinds: [rgb(0x4c7fd6), rgb(0x35ad9f), rgb(0x9f7de0), rgb(0x8ab861), rgb(0xe3a455), rgb(0x76809a)],
};

static LIGHT: Palette = Palette {
    canvas: rgb(0xf3f5f9),
    panel: rgb(0xffffff),
    card: rgb(0xf6f7fa),
    raised: rgb(0xe6eaf2),
    border: rgb(0xd9dee8),
    wire: rgb(0x949eb3),
    text: rgb(0x1b2130),
    dim: rgb(0x5b657a),
    accent: rgb(0x1f63d6),
    good: rgb(0x12804f),
    bad: rgb(0xd0243c),
    warning: rgb(0xb35c00),
    phases: [rgb(0x2a6fdb), rgb(0x7c48d9), rgb(0x0b8a7e)],
    kinds: [rgb(0x4c7fd6), rgb(0x35ad9f), rgb(0x9f7de0), rgb(0x8ab861), rgb(0xe8a54e), rgb(0x9aa3b8)],
};

pub fn palette(ui: &egui::Ui) -> &'static Palette {
    if ui.visuals().dark_mode { &DARK } else { &LIGHT }
}

/// `share` of the way from one colour to another.
pub fn mix(from: Color32, to: Color32, share: f32) -> Color32 {
    from.lerp_to_gamma(to, share.clamp(0.0, 1.0))
}

impl Palette {
    pub fn phase(&self, phase: Phase) -> Color32 {
        self.phases[match phase {
            Phase::Forward => 0,
            Phase::Backward => 1,
            Phase::Optimizer => 2,
        }]
    }

    pub fn kind(&self, kind: Kind) -> Color32 {
        self.kinds[kind.index()]
    }

    /// The word that goes with the colour, since colour is never the only signal.
    pub fn health(&self, health: Health) -> Option<(&'static str, Color32)> {
        health.badge().map(|(word, tone)| (word, self.tone(tone)))
    }

    pub fn tone(&self, tone: Tone) -> Color32 {
        match tone {
            Tone::Dim => self.dim,
            Tone::Good => self.good,
            Tone::Warning => self.warning,
            Tone::Bad => self.bad,
        }
    }

    /// For a column's bands: the kinds, and then two greys for what the summary alone tells of.
    pub fn bands(&self) -> impl Iterator<Item = Color32> {
        self.kinds.into_iter().chain([self.wire, mix(self.wire, self.panel, 0.55)])
    }

    pub fn non_finite(&self, value: f64) -> Color32 {
        if value.is_nan() { self.bad } else { self.warning }
    }

    /// For a signed share of the largest magnitude. Its hues are none of those that mean trouble.
    pub fn heat(&self, share: f32) -> Color32 {
        mix(self.canvas, if share < 0.0 { self.phases[0] } else { self.good }, share.abs())
    }
}

/// A phase's shape, which tells it apart without its colour.
pub fn phase_mark(phase: Phase) -> &'static str {
    match phase {
        Phase::Forward => "▼",
        Phase::Backward => "▲",
        Phase::Optimizer => "◆",
    }
}

static STRONG: LazyLock<FontFamily> = LazyLock::new(|| FontFamily::Name("strong".into()));

pub fn regular(size: f32) -> FontId {
    FontId::proportional(size)
}

pub fn strong(size: f32) -> FontId {
    FontId::new(size, STRONG.clone())
}

pub fn mono(size: f32) -> FontId {
    FontId::monospace(size)
}

fn fonts() -> FontDefinitions {
    let mut fonts = FontDefinitions::default();
    let fallbacks = fonts.families.get(&FontFamily::Monospace).cloned().unwrap_or_default();
    let faces: [(_, &str, &[u8]); 2] = [
        (FontFamily::Proportional, "Inter", include_bytes!("../fonts/Inter-Regular.otf")),
        (STRONG.clone(), "Inter SemiBold", include_bytes!("../fonts/Inter-SemiBold.otf")),
    ];
    for (family, name, bytes) in faces {
        fonts.font_data.insert(name.to_owned(), Arc::new(FontData::from_static(bytes)));
        fonts.families.insert(family, [name.to_owned()].into_iter().chain(fallbacks.clone()).collect());
    }
    fonts
}

fn dress(style: &mut egui::Style, palette: &Palette) {
    style.text_styles.extend([
        (TextStyle::Body, regular(13.0)),
        (TextStyle::Button, regular(12.5)),
        (TextStyle::Small, regular(11.0)),
        (TextStyle::Heading, strong(16.0)),
        (TextStyle::Monospace, mono(11.5)),
    ]);
    style.spacing.item_spacing = vec2(8.0, 5.0);
    style.spacing.button_padding = vec2(9.0, 4.0);
    style.spacing.interact_size.y = 18.0;
    let visuals = &mut style.visuals;
    (visuals.panel_fill, visuals.window_fill, visuals.extreme_bg_color) =
        (palette.panel, palette.panel, palette.canvas);
    (visuals.hyperlink_color, visuals.weak_text_color) = (palette.accent, Some(palette.dim));
    visuals.window_stroke = Stroke::new(1.0, palette.border);
    visuals.window_corner_radius = CornerRadius::same(10);
    visuals.selection.bg_fill = mix(palette.panel, palette.accent, 0.25);
    visuals.selection.stroke = Stroke::new(1.0, palette.text);
    let widgets = &mut visuals.widgets;
    let states = [
        (&mut widgets.noninteractive, palette.panel),
        (&mut widgets.inactive, palette.raised),
        (&mut widgets.hovered, mix(palette.raised, palette.accent, 0.2)),
        (&mut widgets.active, mix(palette.raised, palette.accent, 0.35)),
        (&mut widgets.open, palette.raised),
    ];
    for (state, fill) in states {
        (state.bg_fill, state.weak_bg_fill, state.expansion) = (fill, fill, 0.0);
        (state.corner_radius, state.fg_stroke.color) = (CornerRadius::same(5), palette.text);
        state.bg_stroke = Stroke::new(1.0, palette.border);
    }
}

/// It takes effect in the next frame.
pub fn install(context: &egui::Context) {
    context.set_fonts(fonts());
    context.style_mut_of(Theme::Dark, |style| dress(style, &DARK));
    context.style_mut_of(Theme::Light, |style| dress(style, &LIGHT));
}

pub fn icon_colours() -> [Color32; 3] {
    [DARK.card, DARK.accent, DARK.bad]
}
