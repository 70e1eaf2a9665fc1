use super::page::*;
use gradtape_debugger::layers::{Layer, Layers, Measure, Shades, known};
use gradtape_debugger::words::{counted, grouped, number};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const SPARK_WIDTH: usize = 12;

/// Each bar is the highest of its share of the known values.
fn sparkline(series: &[f32]) -> String {
    let values = Vec::from_iter(known(series));
    let (shades, width) = (Shades::over(values.iter().copied()), values.len().min(SPARK_WIDTH));
    let highest = |bar: usize| {
        values[bar * values.len() / width..(bar + 1) * values.len() / width].iter().copied().fold(f32::MIN, f32::max)
    };
    let bar = |value: f32| if value.is_finite() { BARS[(shades.share(value) * 7.0).round() as usize] } else { '!' };
    (0..width).map(highest).map(bar).collect()
}

fn history(series: Option<&Vec<f32>>) -> Cell {
    let text = series
        .and_then(|series| Some(format!("{:SPARK_WIDTH$} {}", sparkline(series), latest(known(series).next_back()?))));
    (PLAIN, text.unwrap_or("-".to_owned()))
}

fn latest(value: f32) -> String {
    if value.is_finite() { number(value.into()) } else { "not finite".to_owned() }
}

fn table(page: &mut Page, title: &str, layers: &[Layer], measures: &[Measure]) {
    let row = |name: Cell, cell: &dyn Fn(Measure) -> Cell, odd: Cell| {
        let [a, b, c] = [0, 1, 2].map(|at| measures.get(at).map(|&measure| cell(measure)).unwrap_or_default());
        [name, a, b, c, odd]
    };
    let head = row((STRONG, title.to_owned()), &|measure| (STRONG, measure.names()[1].to_owned()), Cell::default());
    let rows = layers.iter().map(|layer| {
        let odd = layer.odd.map(|odd| format!("<- {}", odd.words())).unwrap_or_default();
        let style = if layer.odd.is_some() { NOTICE } else { PLAIN };
        row((style, layer.name.clone()), &|measure| history(layer.series(measure)), (NOTICE, odd))
    });
    if !layers.is_empty() {
        page.gap();
        page.table(2, [head].into_iter().chain(rows));
    }
}

pub fn layers(layers: &Layers) -> Page {
    let mut page = Page::default();
    let [first, last] = [layers.steps.first(), layers.steps.last()].map(|step| grouped(step.copied().unwrap_or(0)));
    let odd = match layers.all().filter(|layer| layer.odd.is_some()).count() {
        0 => "Nothing is odd".to_owned(),
        count => format!("{} marked as odd", counted(count as u64, "row")),
    };
    page.heading(PLAIN, &format!("Steps {first} to {last}, each figure with its latest value. {odd}."));
    page.gap();
    let own = [("Loss", &layers.loss), ("Learning rate", &layers.learning_rate)];
    page.table(2, own.map(|(name, series)| [(STRONG, name.to_owned()), history(Some(series))]));
    table(&mut page, "Module", &layers.modules, &Measure::OF_MODULES);
    table(&mut page, "Parameter", &layers.parameters, &Measure::OF_PARAMETERS);
    page
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparkline_skips_the_unknown_marks_the_infinite_and_keeps_a_peak() {
        assert_eq!(sparkline(&[1.0, f32::NAN, 8.0, f32::INFINITY]), "▁█!");
        assert_eq!(sparkline(&[1e-6, 1e-3, 10.0]), "▁▄█");
        let peaked = Vec::from_iter((0..120).map(|step| if step == 55 { 9.0 } else { 1.0 }));
        assert_eq!(sparkline(&peaked), "▁▁▁▁▁█▁▁▁▁▁▁");
    }
}
