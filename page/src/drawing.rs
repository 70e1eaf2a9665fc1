//! The graph as it goes into the file, and cutting it down until that is small enough.

use gradtape_debugger::words::{counted, grouped};
use serde::Serialize;
use serde_json::{Value, json};

/// One picture, in whole numbers.
#[derive(Serialize)]
pub(crate) struct Picture {
    size: [i32; 2],
    items: Vec<i32>,
    links: Vec<i32>,
    /// How many of the drawing's boxes this one and those before it need.
    #[serde(skip)]
    boxes: usize,
}

pub(crate) struct Drawing {
    pub facts: Value,
    /// Those of the step, of which the page may hold only some.
    pub ops: u64,
    pub boxes: Vec<Value>,
    /// The most important first.
    pub pictures: Vec<Picture>,
}

/// Each row as its difference from the one before. Pictures mostly repeat each other in another place, so that compresses.
fn differences(rows: &[[i32; 7]]) -> Vec<i32> {
    let before = std::iter::once(&[0; 7]).chain(rows);
    rows.iter().zip(before).flat_map(|(row, before)| (0..7).map(|at| row[at].wrapping_sub(before[at]))).collect()
}

impl Picture {
    pub fn new(size: [i32; 2], items: Vec<[i32; 7]>, links: Vec<[i32; 7]>, boxes: usize) -> Picture {
        Picture { size, items: differences(&items), links: differences(&links), boxes }
    }
}

impl Drawing {
    /// With what it leaves out.
    pub fn facts(&self) -> Value {
        let held = self.boxes.iter().filter(|it| it["op"].is_object() && it["view"] == false).count() as u64;
        let mut facts = self.facts.clone();
        if held < self.ops {
            let (held, all) = (grouped(held), counted(self.ops, "op"));
            facts["left_out"] = json!(format!(
                "This page holds {held} of the graph's {all}. Modules with a dashed border are left out, and \
                 `gradtape view` opens them."
            ));
        }
        facts
    }

    /// Returns false if only the first two pictures are left, which every page needs.
    pub fn halve(&mut self) -> bool {
        let count = self.pictures.len();
        self.pictures.truncate(count.div_ceil(2).max(2));
        self.boxes.truncate(self.pictures.last().map_or(0, |last| last.boxes));
        for group in self.boxes.iter_mut().filter(|it| it["picture"].as_u64() >= Some(self.pictures.len() as u64)) {
            group["picture"] = Value::Null;
        }
        count > 2
    }
}
