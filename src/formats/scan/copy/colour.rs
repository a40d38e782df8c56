//! Colours as each format's readers expect them: bytes in PLY, one packed field in PCD, and 16 bits in LAS.

use super::Kind;
use super::column::{Column, Source};
use crate::formats::element::Element;
use crate::formats::scan::fields::plain_name;
use crate::formats::scan::record::is_packed_colour;

pub(super) const CHANNELS: [&str; 3] = ["red", "green", "blue"];
const NAMES: [[&str; 3]; 5] = [
    CHANNELS,
    ["r", "g", "b"],
    ["diffusered", "diffusegreen", "diffuseblue"],
    // Columns without names: colours follow the coordinates, or an intensity after them.
    ["column4", "column5", "column6"],
    ["column5", "column6", "column7"],
];

pub(super) fn convert(columns: &mut Vec<Column>, kind: Kind) {
    let packed = columns
        .iter()
        .position(|column| is_packed_colour(&column.name) && column.element == Some(Element::U32));
    match packed {
        Some(_) if kind == Kind::Pcd => return,
        Some(place) if find(columns).is_none() => unpack(columns, place),
        _ => {}
    }
    let Some((places, full)) = find(columns) else { return };
    let channels = places.map(|place| columns[place].clone());
    let byte = |channel: &Column| match full {
        65_535.0 => Source::Byte(channel.source.clone().into(), 8),
        _ => Source::Scaled(channel.source.clone().into(), 255.0 / full),
    };
    let fits_bytes = full < 65_535.0 || channels.iter().all(|channel| channel.range.is_widened_byte);
    for ((place, name), channel) in places.into_iter().zip(CHANNELS).zip(&channels) {
        columns[place] = match kind {
            Kind::Las => Column::new(
                name,
                Element::U16,
                Source::Scaled(channel.source.clone().into(), 65_535.0 / full),
            ),
            Kind::Ply if fits_bytes => Column::new(name, Element::U8, byte(channel)),
            _ => Column { name: name.into(), ..channel.clone() },
        };
    }
    if kind == Kind::Pcd {
        // Deeper colours stay beside the packed ones.
        columns.retain(|column| !(fits_bytes && CHANNELS.contains(&column.name.as_str())));
        columns.insert(
            0,
            Column::new("rgb", Element::U32, Source::Packed(channels.each_ref().map(byte).into())),
        );
    }
}

fn unpack(columns: &mut Vec<Column>, place: usize) {
    let packed = columns[place].clone();
    let bytes = [("red", 16), ("green", 8), ("blue", 0), ("alpha", 24)]
        .map(|(name, bit)| Column::new(name, Element::U8, Source::Byte(packed.source.clone().into(), bit)));
    columns.splice(place..=place, bytes.into_iter().take(packed.name.len()));
}

/// The places of red, green and blue, and the value of full brightness: 1, 255 or 65,535.
fn find(columns: &[Column]) -> Option<([usize; 3], f64)> {
    NAMES.iter().find_map(|names| {
        let place = |name| {
            columns.iter().position(|column| column.part.is_none() && plain_name(&column.name) == name)
        };
        let places = [place(names[0])?, place(names[1])?, place(names[2])?];
        let channels = places.map(|place| &columns[place]);
        let brightest = channels.iter().map(|channel| channel.range.ends[1]).fold(0.0, f64::max);
        let are_whole = channels.iter().all(|channel| channel.range.is_whole);
        let full = match brightest {
            _ if channels.iter().any(|channel| channel.range.has_text || channel.range.ends[0] < 0.0) => {
                return None;
            }
            ..=1.0 if channels[0].element.is_none_or(Element::is_float) => 1.0,
            ..=255.0 if are_whole => 255.0,
            ..=65_535.0 if are_whole => 65_535.0,
            _ => return None,
        };
        Some((places, full))
    })
}
