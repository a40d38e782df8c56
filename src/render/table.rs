//! Tables and paragraphs for the terminal.

use comfy_table::{CellAlignment, Table, presets};

/// The columns of the narrowest usual terminal.
const WIDTH: usize = 80;
/// A name is never cut to fewer letters.
const SHORTEST_NAME: usize = 12;

/// The first `text_columns` are set left, and the figures after them right. Columns are two spaces apart if that
/// fits [`WIDTH`], and else one.
pub(crate) fn table(
    header: &[&str],
    text_columns: usize,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    let letters: usize = table.column_max_content_widths().into_iter().map(usize::from).sum();
    let gap = if letters + 2 * (header.len() - 1) <= WIDTH { 2 } else { 1 };
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if index == 0 { 0 } else { gap }, 0));
        column.set_cell_alignment(if index < text_columns {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt()
}

/// The same in [`WIDTH`] columns. Names in the first column lose their start if they must.
pub(crate) fn narrow_table(header: &[&str], text_columns: usize, mut rows: Vec<Vec<String>>) -> String {
    let len = |text: &str| text.chars().count();
    let excess =
        table(header, text_columns, rows.clone()).lines().map(len).max().unwrap_or(0).saturating_sub(WIDTH);
    let room =
        rows.iter().map(|row| len(&row[0])).max().unwrap_or(0).saturating_sub(excess).max(SHORTEST_NAME);
    for name in rows.iter_mut().map(|row| &mut row[0]).filter(|name| len(name) > room) {
        *name = ['…'].into_iter().chain(name.chars().skip(len(name) + 1 - room)).collect();
    }
    table(header, text_columns, rows)
}

/// Each line of `text`, broken to fit [`WIDTH`] columns. A number stays with the word after it, such as its unit, and
/// the rest of an item that starts with a dash is indented.
pub(crate) fn paragraphs(text: &str) -> String {
    let mut lines = Vec::new();
    for paragraph in text.lines() {
        let (mut line, mut group) = (String::new(), String::new());
        let mut words = paragraph.split(' ').peekable();
        while let Some(word) = words.next() {
            group += word;
            if word.ends_with(|last: char| last.is_ascii_digit()) && words.peek().is_some() {
                group.push(' ');
                continue;
            }
            if !line.is_empty() && line.chars().count() + group.chars().count() > WIDTH {
                lines.push(line.trim_end().to_string());
                line = if paragraph.starts_with("- ") { "  " } else { "" }.into();
            }
            line += &(std::mem::take(&mut group) + " ");
        }
        lines.push(line.trim_end().into());
    }
    lines.join("\n")
}

/// As in `256x3x224x224`, which no line break can split.
pub(crate) fn shape(axes: &[usize]) -> String {
    axes.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_never_split_and_a_long_name_keeps_its_end() {
        let start = "x".repeat(75);
        assert_eq!(
            paragraphs(&format!("- {start} 1 GiB more\nnext")),
            format!("- {start}\n  1 GiB more\nnext")
        );
        let narrow = narrow_table(&["name", "size"], 1, vec![vec![format!("{start}.conv1"), "1 GiB".into()]]);
        let row = narrow.lines().last().unwrap();
        assert!(
            row.chars().count() == WIDTH && row.starts_with("…x") && row.ends_with("x.conv1 1 GiB"),
            "{row}"
        );
    }
}
