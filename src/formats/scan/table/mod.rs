//! XYZ, TXT, CSV and PTS: a point a line, maybe under titles and a line of names.

mod cells;

use cells::{Delimiter, Marks, SPREADSHEET_ERRORS, split};

use super::fields::{NormalGuess, Picker, unnamed};
use super::text::{Lines, number};
use super::{Facts, Visitor};
use crate::error::{Error, Result};
use crate::formats::element::Element;

const MOST_TITLES: usize = 1000;
const COMMENTS: [&str; 4] = ["#", "//", "%", "!"];
const NAME_THEM: &str =
    "put a first line above the points that names every column, with x, y and z among them";

#[derive(Clone)]
struct Layout {
    delimiter: Delimiter,
    names: Vec<String>,
    picker: Picker,
    is_named: bool,
}

fn is_comment(line: &str) -> bool {
    let starts = |mark: &&str| line.trim_start().starts_with(mark);
    COMMENTS.iter().any(starts) && !SPREADSHEET_ERRORS.iter().any(starts)
}

/// Without the empty cells at its end.
fn filled<'a, 'b>(cells: &'a [&'b str]) -> &'a [&'b str] {
    &cells[..cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)]
}

impl Layout {
    /// If the line names x, y and z. Units in brackets do not count.
    fn named(line: &str) -> Option<Self> {
        let mut depth = 0;
        let outside = |letter: &char| {
            let was_outside = depth == 0;
            depth = (depth + i32::from("([".contains(*letter)) - i32::from(")]".contains(*letter))).max(0);
            was_outside && depth == 0
        };
        let line: String = line.trim_start_matches(['#', '/', '%', '!']).chars().filter(outside).collect();
        let delimiter = cells::delimiter(&line);
        let names: Vec<_> = filled(&split(&line, delimiter)).iter().map(|name| name.to_string()).collect();
        Some(Self {
            picker: Picker::new(names.iter().map(String::as_str))?,
            delimiter,
            names,
            is_named: true,
        })
    }

    fn unnamed(delimiter: Delimiter, skipped: usize, columns: usize) -> Option<Self> {
        let names = [vec!["index".into(); skipped], unnamed(columns)].concat();
        Some(Self {
            picker: Picker::new(names.iter().map(String::as_str))?,
            delimiter,
            names,
            is_named: false,
        })
    }

    /// That of the points, if `line` is the first of them. `header` is the last line of names, and `title`
    /// the cells of the last other line.
    fn of_points(line: &str, header: Option<&(Self, bool)>, title: usize) -> Result<Option<Self>, String> {
        let delimiter = cells::delimiter(line);
        let is_number = |cell: &&&str| !cell.is_empty() && Marks::default().number(cell).is_some();
        let cells = split(line, delimiter);
        let (columns, numbers) = (filled(&cells).len(), cells.iter().filter(is_number).count());
        if let Some((header, is_commented)) = header.filter(|_| numbers > 0) {
            let fits = |delimiter: &Delimiter| {
                let cells = split(line, *delimiter);
                (filled(&cells).len()..=cells.len()).contains(&header.names.len())
            };
            match [header.delimiter, delimiter].into_iter().find(fits) {
                Some(delimiter) => return Ok(Some(Self { delimiter, ..header.clone() })),
                // R names no column for its rows' names.
                None if columns == header.names.len() + 1 && line.starts_with('"') => {
                    return Ok(Self::named(&format!("row;{}", header.names.join(";")))
                        .map(|named| Self { delimiter, ..named }));
                }
                None if *is_commented => {}
                None => {
                    return Err(format!(
                        "has {columns} values under {} names; give each column one name",
                        header.names.len()
                    ));
                }
            }
        }
        match cells.iter().take(3).filter(is_number).count() {
            3 if title == columns && columns > 3 => {
                Err(format!("stands under names with no x, y and z; {NAME_THEM}"))
            }
            3 => Ok(Self::unnamed(delimiter, 0, columns)),
            _ if numbers < 2
                || cells.first().is_some_and(|first| !is_number(&first)) && numbers + 1 < columns.max(4) =>
            {
                Ok(None)
            }
            _ => Err(format!("does not start with three numbers; {NAME_THEM}")),
        }
    }
}

/// pandas names columns 0, 1, 2 and so on, maybe after an index. Returns the columns before them.
fn numbered_names(cells: &[&str]) -> Option<usize> {
    let skipped = usize::from(cells.first()?.is_empty());
    (cells.len() >= skipped + 3
        && cells[skipped..].iter().zip(0..).all(|(cell, index)| cell.parse() == Ok(index) && cell.len() < 3))
    .then_some(skipped)
}

/// Leaves `lines` at the first point. In a PTS file, also returns the count before it.
fn find_layout(lines: &mut Lines, is_pts: bool) -> Result<(Layout, Option<u64>)> {
    let (mut header, mut title, mut count) = (None, 0, None);
    for _ in 0..MOST_TITLES {
        if !lines.advance()? {
            break;
        }
        let line = lines.text();
        let delimiter = cells::delimiter(&line);
        let cells = split(&line, delimiter);
        if let Some(named) = Layout::named(&line) {
            header = Some((named, is_comment(&line)));
        } else if is_comment(&line) || filled(&cells).is_empty() {
            continue;
        } else if let Ok(promised) = line.trim().parse() {
            count = is_pts.then_some(promised);
        } else if let Some(skipped) =
            numbered_names(&cells).filter(|_| header.is_none() && delimiter == Some(','))
        {
            let layout = Layout::unnamed(delimiter, skipped, cells.len() - skipped).expect("three columns");
            let refusal = lines.refuse(format_args!("may be a point or the names of columns; {NAME_THEM}"));
            return if lines.advance()? && (skipped > 0 || lines.text().contains('.')) {
                Ok((layout, count))
            } else {
                Err(refusal)
            };
        } else if let Some(layout) =
            Layout::of_points(&line, header.as_ref(), title).map_err(|problem| lines.refuse(problem))?
        {
            return Ok((layout, count));
        } else {
            title = filled(&cells).len();
        }
    }
    Err(Error::file(lines.path, "it holds no table of points; expected lines that start with x, y and z"))
}

pub(super) fn read(mut lines: Lines, is_pts: bool, visit: Visitor) -> Result<Facts> {
    let (Layout { delimiter, mut names, picker, is_named }, mut promised) = find_layout(&mut lines, is_pts)?;
    let (mut marks, mut guess, mut rows, mut is_first) = (Marks::default(), NormalGuess::default(), 0, true);
    // While each row's first value is one more than the last row's.
    let mut counter = Some(f64::NAN).filter(|_| !is_named && names.len() > 3);
    while std::mem::take(&mut is_first) || lines.advance()? {
        let line = lines.text();
        let cells = split(&line, delimiter);
        let columns = filled(&cells).len();
        if is_comment(&line) || columns == 0 {
            continue;
        }
        if let Some((so_far, more)) = promised.filter(|_| columns == 1).zip(cells[0].parse::<u64>().ok()) {
            promised = Some(so_far.saturating_add(more));
            continue;
        }
        if !(columns..=cells.len()).contains(&names.len()) {
            return Err(lines.refuse(format_args!(
                "has {columns} values, and the lines above have {}; fix or remove it",
                names.len()
            )));
        }
        let coordinates = picker.position().map(|place| cells[place]);
        let position = coordinates.map(|cell| marks.number(cell));
        match position.iter().position(Option::is_none) {
            // Files that were joined repeat their names.
            Some(_) if Layout::named(&line).is_some_and(|again| again.picker == picker) => continue,
            Some(axis) => return Err(lines.not_a_number(coordinates[axis], ["x", "y", "z"][axis])),
            None if marks.are_mixed() => return Err(lines.refuse(
                "mixes decimal points and commas with the lines above; use one mark, and none for thousands",
            )),
            None => {}
        }
        let mut axes = position.into_iter().flatten();
        let other = |place: usize| {
            number(cells[place]).or_else(|| Marks::default().number(cells[place])).unwrap_or(f64::NAN)
        };
        let point = picker.point(|place| axes.next().unwrap_or_else(|| other(place)));
        counter = counter
            .filter(|last| last.is_nan() || last + 1.0 == point.position[0])
            .map(|_| point.position[0]);
        guess.add(&point);
        visit(point);
        let digits = lines.digits(coordinates);
        lines.note(digits);
        rows += 1;
    }
    match promised {
        Some(promised) if rows < promised => Err(lines.cut_off(rows, promised, "points")),
        _ if rows > 4 && counter.is_some() => Err(Error::file(
            lines.path,
            format_args!("its first column counts the points, so it is hardly x; {NAME_THEM}"),
        )),
        _ => Ok(Facts {
            has_normals: is_named || guess.settle(&mut names),
            ..lines.facts([Element::F64; 3], names)
        }),
    }
}
