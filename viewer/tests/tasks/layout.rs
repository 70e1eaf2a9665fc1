//! What must hold of any picture of a graph, tried on every sample with all its groups open.

use crate::runs::sample;
use egui::{Rect, pos2};
use gradtape_debugger::Run;
use gradtape_debugger::graph::{Item, Scene, Sheet, View};

fn rect(item: &Item) -> Rect {
    Rect::from_min_size(item.corner.into(), item.size.into())
}

#[test]
fn every_op_has_a_box_of_its_own_and_wires_pass_between_them() {
    for name in ["healthy", "nan", "oom-leak", "oom-peak", "index"] {
        let run = Run::open(sample(name), None).unwrap();
        let rank = &run.ranks[0];
        let sheet = Sheet::load(rank, rank.steps.events_in(0).unwrap());
        let view = View { open: sheet.groups.iter().map(|group| group.key).collect(), ..View::default() };
        let scene = Scene::new(&sheet, &view);
        let boxes = Vec::from_iter(scene.items.iter().filter(|item| !item.is_open).map(rect));
        assert_eq!(boxes.len(), sheet.rows.iter().filter(|row| !row.is_view).count(), "{name}");
        for (index, own) in boxes.iter().enumerate() {
            assert!(boxes[..index].iter().all(|other| !other.intersects(*own)), "{name}: {own:?} overlaps another");
        }
        for item in &scene.items {
            let rows = sheet.rows_of(item.member);
            for outer in scene.items.iter().filter(|outer| outer.depth < item.depth) {
                let is_inside = sheet.rows_of(outer.member).contains(&rows.start);
                assert_eq!(rect(outer).contains_rect(rect(item)), is_inside, "{name}: {}", item.title);
            }
        }
        assert!(name == "index" || scene.links.len() > boxes.len() / 2, "{name}");
        for link in &scene.links {
            assert!(link.from[1] <= link.bend && link.bend < link.to[1], "{name}: {link:?} goes upwards");
            let bend = pos2(link.from[0], link.bend);
            for piece in [Rect::from_two_pos(link.from.into(), bend), Rect::from_two_pos(bend, link.to.into())] {
                assert!(boxes.iter().all(|it| !it.shrink(0.5).intersects(piece)), "{name}: {link:?} crosses a box");
            }
        }
    }
}
