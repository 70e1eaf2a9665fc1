use super::page::*;
use super::{module_name, op_name};
use gradtape_debugger::diagnose::{BatchTensor, Diagnosis, Spike};
use gradtape_debugger::words::{counted, number};

fn batch_text(batch: &BatchTensor) -> String {
    let mut text = format!("{}, ", batch.tensor);
    text.extend(batch.rows.as_ref().map(|rows| format!("rows {rows} of the data, ")));
    text += &format!("from {}", batch.place.short_line());
    text.extend(batch.growth.map(|growth| format!(", {} times its usual size", number(growth))));
    text
}

fn rows(spike: &Spike, trace: &str, names_rank: bool) -> Vec<(&'static str, String)> {
    let began = spike.began.as_ref().zip(spike.growth).map(|(place, growth)| {
        let module = module_name(place).map(|module| format!("{module}, ")).unwrap_or_default();
        let (line, op, phase) = (place.short_line(), op_name(place), place.phase);
        ("Began in", format!("{module}{line}, {phase}: {op} gave {} times its usual size", number(growth)))
    });
    let batch =
        spike.batch.iter().enumerate().map(|(at, batch)| (if at == 0 { "Batch" } else { "" }, batch_text(batch)));
    let rank = if names_rank { format!(" --rank {}", spike.rank) } else { String::new() };
    let replay = spike.replayable.then(|| ("Replay", format!("gradtape replay {trace} --step {}{rank}", spike.step)));
    let sample = spike.rows.as_ref().map(|rows| ("Mostly from", rows.text()));
    began
        .into_iter()
        .chain(batch)
        .chain(sample)
        .chain(spike.mark.clone().map(|mark| ("Latest mark", mark)))
        .chain(replay)
        .collect()
}

pub(super) fn spikes(page: &mut Page, diagnosis: &Diagnosis, trace: &str) {
    let names_rank = diagnosis.coverage.ranks > 1;
    for spike in &diagnosis.spikes {
        let mut title = format!("Spike at step {}", spike.step);
        title.extend((spike.pass > 0).then(|| format!(", pass {}", spike.pass)));
        title.extend(names_rank.then(|| format!(", rank {}", spike.rank)));
        page.gap();
        page.line(2, [(NOTICE, &title), (PLAIN, &format!(": {}.", spike.text))]);
        page.table(
            4,
            rows(spike, trace, names_rank).into_iter().map(|(name, text)| [(DIM, name.to_owned()), (PLAIN, text)]),
        );
    }
    let lower = diagnosis.spike_count - diagnosis.spikes.len();
    if lower > 0 {
        page.gap();
        page.line(2, [(DIM, &format!("And {}.", counted(lower as u64, "lower spike")))]);
    }
}
