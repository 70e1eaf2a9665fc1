//! Which part of a scene is on the screen.

use crate::job::Pool;
use egui::{Pos2, Rect, Response, Ui, Vec2};

const ZOOMS: [f32; 2] = [0.02, 2.0];
/// The share of the remaining way that a glide leaves after a second.
const GLIDE: f32 = 1e-7;

#[derive(Clone, Copy)]
pub struct Camera {
    /// In the scene.
    pub centre: Pos2,
    pub zoom: f32,
    pub screen: Rect,
    goal: Option<(Pos2, f32)>,
}

impl Default for Camera {
    fn default() -> Camera {
        Camera { centre: Pos2::ZERO, zoom: 1.0, screen: Rect::ZERO, goal: None }
    }
}

impl Camera {
    pub fn point(&self, at: [f32; 2]) -> Pos2 {
        self.screen.center() + (Pos2::from(at) - self.centre) * self.zoom
    }

    pub fn rect(&self, corner: [f32; 2], size: [f32; 2]) -> Rect {
        Rect::from_min_size(self.point(corner), Vec2::from(size) * self.zoom)
    }

    /// In the scene.
    pub fn visible(&self) -> Rect {
        Rect::from_center_size(self.centre, self.screen.size() / self.zoom)
    }

    pub fn glide_to(&mut self, centre: Pos2, zoom: f32) {
        self.goal = Some((centre, zoom.clamp(ZOOMS[0], ZOOMS[1])));
    }

    pub fn jump_to(&mut self, centre: Pos2, zoom: f32) {
        (self.centre, self.zoom, self.goal) = (centre, zoom.clamp(ZOOMS[0], ZOOMS[1]), None);
    }

    pub fn fit(&mut self, size: [f32; 2]) {
        let zoom = ((self.screen.size() - Vec2::splat(40.0)) / Vec2::from(size)).min_elem().min(1.0);
        self.glide_to(Pos2::from(size) / 2.0, zoom);
    }

    /// Follows the pointer and the wheel, or goes on gliding.
    pub fn steer(&mut self, ui: &Ui, canvas: &Response, pool: &Pool) {
        let (wheel, pinch, seconds) = ui.input(|it| (it.smooth_scroll_delta(), it.zoom_delta(), it.stable_dt));
        let pointer = ui.ctx().pointer_hover_pos().filter(|_| canvas.contains_pointer());
        let pan = canvas.drag_delta() + pointer.map_or(Vec2::ZERO, |_| wheel);
        if let Some(pointer) = pointer.filter(|_| pinch != 1.0) {
            let (zoom, offset) = ((self.zoom * pinch).clamp(ZOOMS[0], ZOOMS[1]), pointer - self.screen.center());
            self.jump_to(self.centre + offset / self.zoom - offset / zoom, zoom);
        } else if pan != Vec2::ZERO {
            self.jump_to(self.centre - pan / self.zoom, self.zoom);
        } else if let Some((centre, zoom)) = self.goal {
            let share = 1.0 - GLIDE.powf(seconds);
            (self.centre, self.zoom) = (self.centre.lerp(centre, share), self.zoom + (zoom - self.zoom) * share);
            if self.centre.distance(centre) * self.zoom < 0.5 && (self.zoom / zoom - 1.0).abs() < 0.005 {
                self.jump_to(centre, zoom);
            }
            pool.unsettle();
        }
    }
}
