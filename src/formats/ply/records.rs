//! The records of a PLY file, as text or binary.

use std::io::{self, BufRead, ErrorKind, Read};

use super::header::{Encoding, Header, Table};
use crate::formats::element::Element;
use crate::formats::scan::text::{Digits, number};
use crate::size::MIB;

const LONGEST_LINE: u64 = MIB as u64;

pub(super) struct Records<'a> {
    input: &'a mut dyn BufRead,
    encoding: Encoding,
    buffer: Vec<u8>,
    line: usize,
    newline: u8,
    /// The last record: a value for each property; for a list, its length.
    pub(super) values: Vec<f64>,
    /// For each of those values in a text file, how it was printed.
    pub(super) digits: Vec<Digits>,
}

impl<'a> Records<'a> {
    pub(super) fn new(input: &'a mut dyn BufRead, header: &Header) -> Self {
        let Header { encoding, lines, newline, .. } = *header;
        Self {
            input,
            encoding,
            buffer: Vec::new(),
            line: lines,
            newline,
            values: Vec::new(),
            digits: Vec::new(),
        }
    }

    /// Fails with `UnexpectedEof` at the end of the file, and `InvalidData` on a malformed record.
    pub(super) fn next(&mut self, table: &Table) -> io::Result<()> {
        self.values.clear();
        self.digits.clear();
        match self.encoding {
            Encoding::Ascii => self.next_text(table),
            Encoding::Binary { big_endian } => self.next_binary(table, big_endian),
        }
    }

    /// What is odd about the end of the file, once all records are read.
    pub(super) fn doubt(&mut self) -> io::Result<Option<&'static str>> {
        // 0x1a ends a DOS text file.
        if self.input.fill_buf()?.iter().any(|byte| !byte.is_ascii_whitespace() && *byte != 0x1a) {
            return Ok(Some("the file goes on after all that its header lists, and the rest is ignored"));
        }
        let ends_in_a_number = self.encoding == Encoding::Ascii
            && self.buffer.last().is_some_and(|byte| !byte.is_ascii_whitespace());
        Ok(ends_in_a_number.then_some("its last line has no end, so its last number may be cut off"))
    }

    fn next_binary(&mut self, table: &Table, big_endian: bool) -> io::Result<()> {
        // Everything up to and including a list's length has a fixed size, and is read at once.
        for run in table.properties.split_inclusive(|property| property.length.is_some()) {
            let elements = run.iter().map(|property| property.length.unwrap_or(property.element));
            self.buffer.resize(elements.clone().map(Element::size).sum(), 0);
            self.input.read_exact(&mut self.buffer)?;
            let mut bytes = &self.buffer[..];
            for element in elements {
                self.values.push(element.decode(bytes, big_endian));
                bytes = &bytes[element.size()..];
            }
            if let Some(list) = run.last().filter(|property| property.length.is_some()) {
                let bytes =
                    list_length(self.values[self.values.len() - 1])? as u64 * list.element.size() as u64;
                if io::copy(&mut self.input.take(bytes), &mut io::sink())? < bytes {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
            }
        }
        Ok(())
    }

    fn next_text(&mut self, table: &Table) -> io::Result<()> {
        self.buffer.clear();
        while self.buffer.trim_ascii().is_empty() {
            self.buffer.clear();
            self.line += 1;
            if self.input.take(LONGEST_LINE).read_until(self.newline, &mut self.buffer)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        let (line, text) = (self.line, String::from_utf8_lossy(&self.buffer));
        if self.buffer.len() as u64 == LONGEST_LINE {
            return Err(invalid(format!("line {line} is longer than a MiB")));
        }
        let mut words = text.split_ascii_whitespace();
        for property in &table.properties {
            let missing = || match self.buffer.ends_with(&[self.newline]) {
                true => invalid(format!("line {line} ends before its value for `{}`", property.name)),
                false => ErrorKind::UnexpectedEof.into(),
            };
            let word = words.next().ok_or_else(missing)?;
            let value = number(word).ok_or_else(|| {
                invalid(format!(
                    "line {line} has `{word:.40}` for `{}`; expected a number such as -1.5",
                    property.name
                ))
            })?;
            if property.length.is_some() && value != 0.0 {
                words.nth(list_length(value)? - 1).ok_or_else(missing)?;
            }
            self.values.push(property.element.rounded(value));
            self.digits.push(Digits::of(word));
        }
        match words.next() {
            Some(word) if table.name == "vertex" => Err(invalid(format!(
                "line {line} goes on with `{word:.40}` after all the values that the header lists"
            ))),
            _ => Ok(()),
        }
    }
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem)
}

fn list_length(value: f64) -> io::Result<usize> {
    let is_count = value.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(&value);
    if is_count { Ok(value as usize) } else { Err(invalid(format!("a list has the length {value}"))) }
}
