//! The desktop viewer. It draws, and `gradtape-debugger` answers every question that it asks, off the drawing thread.
//!
//! This crate is internal to gradtape, and has no stable interface.

mod app;
mod browser;
mod clipboard;
mod explorer;
mod job;
mod keys;
mod options;
mod panes;
mod raster;
mod request;
mod save;
mod session;
mod settings;
mod theme;
mod toolbar;
mod welcome;
mod widgets;

pub use app::Viewer;
pub use egui::Theme;
pub use options::{Options, Pane};
pub use raster::screenshot;
pub use settings::settings_file;

pub const SMALLEST_WINDOW: [f32; 2] = [900.0, 560.0];

impl eframe::App for Viewer {
    fn ui(&mut self, ui: &mut egui::Ui, _: &mut eframe::Frame) {
        self.show(ui);
    }
}

/// Whether there is anywhere to put a window.
pub fn has_display() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    cfg!(any(windows, target_os = "macos")) || ["DISPLAY", "WAYLAND_DISPLAY", "WAYLAND_SOCKET"].into_iter().any(is_set)
}

/// Returns when the window is closed. It must be called on the main thread.
pub fn open_window(options: Options, size: [u32; 2]) -> Result<(), String> {
    let viewport = egui::ViewportBuilder::default()
        .with_app_id("gradtape")
        .with_icon(raster::icon())
        .with_inner_size(size.map(|side| side as f32))
        .with_min_inner_size(SMALLEST_WINDOW);
    let native = eframe::NativeOptions { viewport, ..Default::default() };
    let open = || eframe::run_native("gradtape", native, Box::new(|_| Ok(Box::new(Viewer::new(options)))));
    // The windowing libraries panic where one of the system's own is missing.
    let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(open));
    ended.map_or(Err("the window failed".to_owned()), |ended| ended.map_err(|error| error.to_string()))
}
