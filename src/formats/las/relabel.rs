//! A copy of a LAS file with new classes. Everything else passes through as bytes.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use laz::{LasZipCompressor, LazItemRecordBuilder, LazVlr};

use super::header::{Header, RECORD_HEADER, at};
use super::points::Points;
use super::unreadable;
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::has_extension;
use crate::formats::scan::Classifier;

/// `out` is compressed if its name ends in `.laz`.
pub(in crate::formats) fn relabel(
    path: &Path,
    mut input: impl Read + Seek + Send + Sync,
    length: u64,
    out: &mut AtomicFile,
    class_at: Classifier,
) -> Result<()> {
    let header = Header::read(&mut input, length).map_err(unreadable(path))?;
    let out_path = out.path().to_path_buf();
    let failed = Error::writing(&out_path);
    let items = LazItemRecordBuilder::default_for_point_format_id(header.format, header.extra_bytes());
    let compression = items.ok().filter(|_| has_extension(&out_path, "laz")).map(LazVlr::from_laz_items);
    let (output, mut bytes) = (out.stream(), header.bytes.clone());
    write_start(&header, compression.as_ref(), &mut bytes, &mut input, output).map_err(&failed)?;

    let (mut points, _) = Points::new(&mut input, &header, length).map_err(unreadable(path))?;
    let mut copy_points = |write: &mut dyn FnMut(&[u8]) -> io::Result<()>| {
        let (mut record, (at, bits)) = (vec![0; header.point_bytes], header.class_field());
        (0..header.points).try_for_each(|_| {
            crate::interrupt::check()?;
            points.next(&mut record).map_err(unreadable(path))?;
            if let Some(class) = class_at(header.point(&record).position) {
                record[at] = record[at] & !bits | class as u8;
            }
            write(&record).map_err(&failed)
        })
    };
    match compression {
        None => copy_points(&mut |record| output.write_all(record))?,
        Some(compression) => {
            let compressor = LasZipCompressor::new(&mut *output, compression);
            let mut compressor = compressor.map_err(|error| failed(io::Error::other(error.to_string())))?;
            copy_points(&mut |record| compressor.compress_one(record))?;
            compressor.done().map_err(&failed)?;
        }
    }
    drop(points);
    write_end(&header, &mut bytes, &mut input, output).map_err(&failed)
}

fn set(header: &mut [u8], at: usize, value: &[u8]) {
    header[at..at + value.len()].copy_from_slice(value);
}

fn copy(input: &mut (impl Read + Seek), bytes: Range<u64>, output: &mut impl Write) -> io::Result<()> {
    input.seek(SeekFrom::Start(bytes.start))?;
    io::copy(&mut input.take(bytes.end - bytes.start), output).map(drop)
}

/// All before the points. `bytes` is the new header, which is written again at the end.
fn write_start(
    header: &Header,
    compression: Option<&LazVlr>,
    bytes: &mut [u8],
    input: &mut (impl Read + Seek),
    output: &mut (impl Write + Seek),
) -> io::Result<()> {
    output.write_all(bytes)?;
    let mut kept = header.records.iter().filter(|record| !record.is_about_compression);
    set(bytes, at::RECORDS, &(kept.clone().count() as u32 + u32::from(compression.is_some())).to_le_bytes());
    kept.try_for_each(|record| copy(input, record.bytes.clone(), output))?;
    if let Some(compression) = compression {
        let mut record = vec![0; RECORD_HEADER as usize];
        compression.write_to(&mut record)?;
        let len = (record.len() - RECORD_HEADER as usize) as u16;
        set(&mut record, 2, LazVlr::USER_ID.as_bytes());
        set(&mut record, 18, [LazVlr::RECORD_ID.to_le_bytes(), len.to_le_bytes()].as_flattened());
        output.write_all(&record)?;
    }
    let records_end = header.records.last().map_or(bytes.len() as u64, |record| record.bytes.end);
    copy(input, records_end..header.points_start, output)?;
    bytes[at::FORMAT] = header.format | if compression.is_some() { 0x80 } else { 0 };
    set(bytes, at::POINTS_START, &(output.stream_position()? as u32).to_le_bytes());
    Ok(())
}

/// All after the points, and the header's pointers to it.
fn write_end(
    header: &Header,
    bytes: &mut [u8],
    input: &mut (impl Read + Seek),
    output: &mut (impl Write + Seek),
) -> io::Result<()> {
    let (first, mut count) = (output.seek(SeekFrom::End(0))?, 0u32);
    for trailer in header.trailers.iter().filter(|trailer| !trailer.is_about_compression) {
        if header.waveforms_start == Some(trailer.bytes.start) {
            set(bytes, at::WAVEFORMS_START, &output.stream_position()?.to_le_bytes());
        }
        copy(input, trailer.bytes.clone(), output)?;
        count += 1;
    }
    if header.has_extended_records() {
        set(bytes, at::EXTENDED_START, &if count > 0 { first } else { 0 }.to_le_bytes());
        set(bytes, at::EXTENDED_RECORDS, &count.to_le_bytes());
    }
    output.rewind().and_then(|()| output.write_all(bytes))
}
