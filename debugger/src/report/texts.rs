//! Every word that a report holds, so that its author can read them all before anyone else does.

use gradtape_recorder::format::{EventId, Name, Summary, texts_of};
use gradtape_recorder::read::Rank;
use itertools::Itertools;

/// Texts of one kind, each a line.
pub struct Texts {
    pub title: &'static str,
    pub lines: Vec<String>,
}

fn listed(title: &'static str, texts: impl Iterator<Item = String>) -> Texts {
    let lines = texts.flat_map(|text| Vec::from_iter(text.lines().map(str::to_owned)));
    Texts { title, lines: lines.filter(|line| !line.trim().is_empty()).unique().collect() }
}

fn frames(rank: &Rank, library: bool) -> impl Iterator<Item = String> {
    let all = rank.names.all_frames().filter(move |frame| frame.library == library);
    all.sorted_by_key(|frame| (&frame.file, frame.line)).map(|frame| {
        let source = if frame.source.is_empty() { String::new() } else { format!(" | {}", frame.source) };
        format!("{}:{} {}{source}", frame.file, frame.line, frame.function)
    })
}

/// By kind. The last has every string of every record once more, in case no other kind has it.
pub fn texts(rank: &Rank) -> Vec<Texts> {
    let names = || rank.names.all().sorted_by_key(|(id, _)| *id).map(|(_, name)| name);
    let marks = records!(rank, Summary::Mark { text, .. } => text.clone());
    let parts = names().filter_map(|name| match name {
        Name::Module(module) => Some(format!("{} {}", module.class, module.path)),
        Name::Label(label) => Some(label.name.clone()),
        _ => None,
    });
    let ops = names().filter_map(|name| match name {
        Name::Op(def) => Some(format!("{}({})", def.name, def.parameters.join(", "))),
        _ => None,
    });
    let mut all = Vec::from_iter(names().flat_map(texts_of).chain(rank.summary.iter().flat_map(texts_of)));
    let of_whole = [
        Some(Summary::Start(rank.start.clone())),
        rank.end.clone().map(Summary::End),
        rank.report.clone().map(Summary::Report),
    ];
    all.extend(of_whole.iter().flatten().flat_map(texts_of));
    let settings = rank.keyframes.iter().flat_map(|keyframe| &keyframe.settings);
    let is_changed = |&(name, value): &(_, _)| rank.environment.get(&format!("setting.{name}")) != Some(value);
    all.extend(settings.filter(is_changed).map(|(name, value)| format!("{name}={value}")));
    all.extend(rank.events(EventId(0)..EventId(u64::MAX)).flat_map(|(_, event)| texts_of(&*event)).unique());
    vec![
        listed("Your source", frames(rank, false)),
        listed("Libraries' source", frames(rank, true)),
        listed("Marks", marks),
        listed("Modules and their tensors", parts),
        listed("Ops", ops),
        listed("Messages and other words", all.into_iter()),
    ]
}
