//! A line as cells, and a cell as a number, as programs and spreadsheets write them.

use crate::formats::scan::text::number;

pub(super) const SPREADSHEET_ERRORS: [&str; 7] =
    ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"];

/// `None` is any run of white space.
pub(super) type Delimiter = Option<char>;

/// Quotes are dropped, and protect delimiters.
pub(super) fn split(line: &str, delimiter: Delimiter) -> Vec<&str> {
    let mut is_quoted = false;
    let is_end = move |letter: char| {
        is_quoted ^= letter == '"';
        !is_quoted && delimiter.map_or(letter.is_whitespace(), |delimiter| letter == delimiter)
    };
    let mut cells = Vec::with_capacity(12);
    cells.extend(
        line.split(is_end)
            .filter(|cell| delimiter.is_some() || !cell.is_empty())
            .map(|cell| cell.trim().trim_matches(['"', '\'']).trim()),
    );
    cells
}

/// For a line of names or of values. A comma between digits may be a decimal mark, so it is the last guess.
pub(super) fn delimiter(line: &str) -> Delimiter {
    let splits = |delimiter: &char| split(line, Some(*delimiter)).len() >= 3;
    let starts_with_numbers = |delimiter| {
        let is_number =
            |cell: &&str| !cell.is_empty() && !cell.ends_with(',') && Marks::default().number(cell).is_some();
        split(line, delimiter).get(..3).is_some_and(|cells| cells.iter().all(is_number))
    };
    let is_spaced = starts_with_numbers(None) && !starts_with_numbers(Some('\t'));
    let is_tabbed = splits(&'\t') && !line.contains(",\t");
    [';', '|'].into_iter().find(splits).or(if is_spaced {
        None
    } else if is_tabbed {
        Some('\t')
    } else {
        Some(',').filter(splits)
    })
}

/// The decimal marks that a file has used.
#[derive(Default)]
pub(super) struct Marks {
    point: bool,
    comma: bool,
}

impl Marks {
    /// A cell that says there is no value gives NaN.
    pub(super) fn number(&mut self, cell: &str) -> Option<f64> {
        if let Some(value) = number(cell) {
            self.point |= cell.contains('.');
            return Some(value);
        }
        if ["", "na", "n/a", "null", "none"]
            .iter()
            .chain(&SPREADSHEET_ERRORS)
            .any(|absent| cell.eq_ignore_ascii_case(absent))
        {
            return Some(f64::NAN);
        }
        // Of two marks the last is the decimal one, and one that repeats groups thousands.
        let cell = cell.replace('\u{2212}', "-").replace(['D', 'd'], "e");
        let last = cell.rfind(['.', ',']).filter(|&at| cell.matches(&cell[at..=at]).count() == 1);
        let (whole, fraction) = last.map_or((&cell[..], ""), |at| (&cell[..at], &cell[at + 1..]));
        let mut groups = whole.split(['.', ',', '\'', ' ', '\u{a0}', '\u{202f}']);
        let first = groups.next()?;
        let rest = groups.map(|group| (group.len() == 3).then_some(group)).collect::<Option<String>>()?;
        let value =
            if last.is_some() { format!("{first}{rest}.{fraction}") } else { format!("{first}{rest}") }
                .parse()
                .ok()?;
        match last.map(|at| &cell[at..=at]) {
            Some(",") => self.comma = true,
            Some(_) => self.point = true,
            None => {
                (self.point, self.comma) =
                    (self.point || cell.contains(','), self.comma || cell.contains('.'))
            }
        }
        Some(value)
    }

    /// Then one of them may group thousands instead.
    pub(super) fn are_mixed(&self) -> bool {
        self.point && self.comma
    }
}
