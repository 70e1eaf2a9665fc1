//! The layers over time.

use gradtape_debugger::diagnose::Failure;
use gradtape_debugger::layers::{Layer, Layers, Measure, Shades, known};
use gradtape_debugger::words::{grouped, nearest, number};
use gradtape_recorder::read::Rank;
use serde_json::{Value, json};

const MOST_ROWS: usize = 150;
const MOST_COLUMNS: usize = 60;

/// At most `most` indices below `count`, evenly apart, with the first and the last.
fn spread(count: usize, most: usize) -> impl Iterator<Item = usize> + Clone {
    let taken = count.min(most);
    (0..taken).map(move |nth| nth * (count - 1) / (taken - 1).max(1))
}

/// In their own order. Those that the failure names come first, then odd ones, and then some from all over.
fn chosen<'l>(all: &'l [Layer], failure: Option<&Failure>) -> Vec<&'l Layer> {
    let is_named = |layer: &Layer| {
        let is_inside =
            |module: &String| layer.name.strip_prefix(module).is_some_and(|it| it.is_empty() || it.starts_with('.'));
        failure.is_some_and(|it| {
            it.parameters.iter().flatten().take(MOST_ROWS).any(|name| *name == layer.name)
                || it.place.module.iter().any(is_inside)
        })
    };
    let some = |is_it: &dyn Fn(&Layer) -> bool| {
        let found = Vec::from_iter((0..all.len()).filter(|&at| is_it(&all[at])));
        Vec::from_iter(spread(found.len(), MOST_ROWS / 3).map(|nth| found[nth]))
    };
    let mut indices = [some(&is_named), some(&|layer| layer.odd.is_some())].concat();
    indices.extend(spread(all.len(), if all.len() <= MOST_ROWS { MOST_ROWS } else { MOST_ROWS - indices.len() }));
    indices.sort_unstable();
    indices.dedup();
    indices.into_iter().map(|at| &all[at]).collect()
}

fn grid(measure: Measure, rows: &[&Layer], all: usize, columns: &[usize]) -> Option<Value> {
    let rounded = |layer: &&Layer| {
        let series = layer.series(measure)?;
        // Some measures are taken only now and then, so a column has the latest since the one before.
        let starts = [0].into_iter().chain(columns.iter().map(|column| column + 1));
        let latest = |(start, &end): (usize, &usize)| known(&series[start..=end]).next_back().unwrap_or(f32::NAN);
        Some(Vec::from_iter(starts.zip(columns).map(|span| nearest(latest(span).into()) as f32)))
    };
    let values = rows.iter().map(rounded).collect::<Option<Vec<_>>>()?;
    let seen = values.iter().flat_map(|series| known(series));
    let shades = seen.clone().next().map(|_| Shades::over(seen))?;
    // A shade from 0 to 100 and its value, with no shade for what is not finite.
    let cell = |&value: &f32| match value {
        _ if value.is_nan() => Value::Null,
        f32::INFINITY => json!([null, "not finite"]),
        _ => json!([(shades.share(value) * 100.0) as u32, number(value.into())]),
    };
    let row = |(layer, series): (&&Layer, &Vec<f32>)| json!({"name": layer.name, "odd": layer.odd.map(|odd| odd.words()), "cells": Vec::from_iter(series.iter().map(cell))});
    let left_out = format!("These are {} of {}. `gradtape layers` has them all.", rows.len(), grouped(all as u64));
    Some(json!({
        "name": measure.names()[1],
        "ends": shades.ends.map(|end| number(end.into())),
        "log": shades.is_log,
        "rows": Vec::from_iter(rows.iter().zip(&values).map(row)),
        "left_out": (rows.len() < all).then_some(left_out),
    }))
}

/// `null` if the trace has no history.
pub(crate) fn layers(rank: &Rank, failure: Option<&Failure>) -> Value {
    let layers = Layers::of(rank, &[]);
    let columns = Vec::from_iter(spread(layers.steps.len(), MOST_COLUMNS));
    let mut grids = Vec::new();
    for (all, measures) in [(&layers.modules, &Measure::OF_MODULES[..]), (&layers.parameters, &Measure::OF_PARAMETERS)]
    {
        let rows = chosen(all, failure);
        grids.extend(measures.iter().filter_map(|&measure| grid(measure, &rows, all.len(), &columns)));
    }
    let usual = if failure.is_some_and(|it| it.mechanism == "not_updated") {
        Measure::UpdateRatio
    } else {
        Measure::GradientNorm
    };
    let first = grids.iter().position(|grid| grid["name"] == usual.names()[1]).unwrap_or(0);
    let steps = Vec::from_iter(columns.iter().map(|&column| format!("step {}", grouped(layers.steps[column]))));
    json!((!grids.is_empty()).then(|| json!({"steps": steps, "grids": grids, "first": first})))
}
