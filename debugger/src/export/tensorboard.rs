//! The histories as TensorBoard's scalars: a file of records, each an `Event` of its protocol.

use crate::layers::Layers;
use gradtape_recorder::read::Rank;
use prost::Message;
use std::io::{self, Write};

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Scalars>,
}

#[derive(Message)]
struct Scalars {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

fn write_record(event: &Event, file: &mut dyn Write) -> io::Result<()> {
    let data = event.encode_to_vec();
    for part in [&(data.len() as u64).to_le_bytes()[..], &data] {
        file.write_all(part)?;
        file.write_all(&crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes())?;
    }
    Ok(())
}

/// TensorBoard reads the files whose names are like this. Each attempt and rank has its own.
pub fn tensorboard_name(rank: &Rank) -> String {
    format!("events.out.tfevents.{}.gradtape.{}.{}", rank.start.unix_seconds as u64, rank.attempt, rank.number)
}

/// The loss, the gradient norm and the learning rate of every step, and the layers of those that the history has.
pub fn tensorboard(rank: &Rank, file: &mut dyn Write) -> io::Result<()> {
    let (layers, wall_time) = (Layers::of(rank, &[]), rank.start.unix_seconds);
    write_record(&Event { wall_time, file_version: Some("brain.Event:2".to_owned()), ..Event::default() }, file)?;
    for passes in rank.steps.passes().chunk_by(|a, b| a.step == b.step) {
        let Some(last) = passes.iter().rfind(|it| it.pass.backward) else { continue };
        let own = [
            ("loss", last.pass.loss),
            ("gradient_norm", last.pass.gradient_norm),
            ("learning_rate", last.pass.learning_rate),
        ];
        let own = own.into_iter().filter_map(|(name, value)| Some((format!("run/{name}"), value? as f32)));
        let column = layers.steps.binary_search(&last.step).ok();
        let of_layers = layers.all().filter_map(|layer| Some((layer, column?))).flat_map(|(layer, column)| {
            let known = layer.measures().filter(move |(_, series)| !series[column].is_nan());
            known.map(move |(measure, series)| (format!("{}/{}", measure.names()[0], layer.name), series[column]))
        });
        let values = own.chain(of_layers).map(|(tag, value)| Scalar { tag, value: Some(value) }).collect();
        let (wall_time, step) = (wall_time + last.pass.seconds, last.step as i64);
        write_record(&Event { wall_time, step, file_version: None, summary: Some(Scalars { values }) }, file)?;
    }
    Ok(())
}
