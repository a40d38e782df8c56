//! TensorBoard's event files: protocol buffers in TFRecord frames.

use prost::Message;

// The fields that we use of TensorFlow's event.proto and summary.proto.

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// What a file starts with. Times are seconds since 1970.
pub(crate) fn header(wall_time: f64) -> Vec<u8> {
    framed(&Event { wall_time, step: 0, file_version: Some("brain.Event:2".into()), summary: None })
}

pub(crate) fn scalars<'a>(
    wall_time: f64,
    step: usize,
    values: impl Iterator<Item = (&'a str, f64)>,
) -> Vec<u8> {
    let values =
        values.map(|(tag, value)| Scalar { tag: tag.into(), simple_value: Some(value as f32) }).collect();
    framed(&Event { wall_time, step: step as i64, file_version: None, summary: Some(Summary { values }) })
}

fn framed(event: &Event) -> Vec<u8> {
    let checked = |bytes: &[u8]| {
        let masked = crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
        [bytes, &masked.to_le_bytes()].concat()
    };
    let body = event.encode_to_vec();
    [checked(&(body.len() as u64).to_le_bytes()), checked(&body)].concat()
}
