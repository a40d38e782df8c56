//! A copy of a PLY file with new classes. Everything else passes through as bytes.

use std::cell::RefCell;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::path::Path;

use super::header::{self, Encoding, Table};
use super::records::Records;
use super::{bad_record, vertices};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::element::{Element, Number, with_element};
use crate::formats::scan::Classifier;

/// A file without classes gets this property.
const NEW_PROPERTY: &str = "property int label";

/// Keeps what is read through it.
struct Tee<'a> {
    input: &'a mut dyn BufRead,
    seen: &'a RefCell<Vec<u8>>,
}

impl Read for Tee<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(bytes)?;
        self.seen.borrow_mut().extend(&bytes[..count]);
        Ok(count)
    }
}

impl BufRead for Tee<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.input.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        if let Ok(bytes) = self.input.fill_buf() {
            self.seen.borrow_mut().extend(&bytes[..count]);
        }
        self.input.consume(count);
    }
}

pub(in crate::formats) fn relabel(
    path: &Path,
    input: &mut dyn BufRead,
    out: &mut AtomicFile,
    class_at: Classifier,
) -> Result<()> {
    let seen = RefCell::new(Vec::new());
    let mut tee = Tee { input, seen: &seen };
    let header = header::read(&mut tee).map_err(|problem| Error::file(path, problem))?;
    let (vertices, picker) = vertices(path, &header)?;
    let (position, class, mut text) = (picker.position(), picker.class(), seen.take());
    if class.is_none() {
        let end = text[..vertices.header_end].trim_ascii_end().len();
        let line = [NEW_PROPERTY.as_bytes(), &text[end..vertices.header_end]].concat();
        text.splice(vertices.header_end..vertices.header_end, line);
    }
    out.append(&text)?;

    let element = class.map_or(Element::I32, |class| vertices.properties[class].element);
    let mut records = Records::new(&mut tee, &header);
    for table in header.tables.iter().filter(|table| !table.properties.is_empty()) {
        for row in 0..table.rows {
            crate::interrupt::check()?;
            records.next(table).map_err(|error| bad_record(path, table, row, &error))?;
            let mut bytes = seen.borrow_mut();
            if std::ptr::eq(table, vertices) {
                let found = class_at(position.map(|place| records.values[place]));
                if let Some(value) = found.map(f64::from).or(class.is_none().then_some(-1.0)) {
                    let place = place_of(class, table, &records.values, &bytes, header.encoding);
                    bytes.splice(place, encode(value, element, header.encoding, class.is_none()));
                }
            }
            out.append(&bytes)?;
            bytes.clear();
        }
    }
    io::copy(input, out.stream()).map(drop).map_err(Error::writing(out.path()))
}

/// The bytes of a `record` that hold a property's value. A new property goes after the last.
fn place_of(
    property: Option<usize>,
    table: &Table,
    values: &[f64],
    record: &[u8],
    encoding: Encoding,
) -> Range<usize> {
    let before = table.properties.iter().zip(values).take(property.unwrap_or(usize::MAX));
    let items = before.map(|(property, &value)| (property, property.length.map_or(0, |_| value as usize)));
    if encoding != Encoding::Ascii {
        let start = items
            .map(|(property, items)| {
                property.length.unwrap_or(property.element).size() + items * property.element.size()
            })
            .sum();
        return start..start + property.map_or(0, |property| table.properties[property].element.size());
    }
    let mut words = record.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    match words.nth(items.map(|(_, items)| 1 + items).sum()) {
        Some(word) => {
            let start = word.as_ptr().addr() - record.as_ptr().addr();
            start..start + word.len()
        }
        None => record.trim_ascii_end().len()..record.trim_ascii_end().len(),
    }
}

fn encode(value: f64, element: Element, encoding: Encoding, is_new: bool) -> Vec<u8> {
    let Encoding::Binary { big_endian } = encoding else {
        return format!("{}{value}", if is_new { " " } else { "" }).into_bytes();
    };
    let mut bytes = with_element!(element, T => bytemuck::bytes_of(&T::narrow(value)).to_vec());
    if big_endian != cfg!(target_endian = "big") {
        bytes.reverse();
    }
    bytes
}
