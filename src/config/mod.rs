//! Settings by `section.key`, each with the line or flag that it came from.
//!
//! Every component takes its own keys out. What is left at the end is unknown, and is reported with
//! the keys that were asked for.

mod document;
mod lists;

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde_json::{Value as Schema, json};
use toml::Value;

use crate::error::{Error, Result};
use crate::size::grouped;
use crate::system::paths;

#[derive(Clone, Debug)]
struct Entry {
    key: String,
    value: Value,
    /// As typed after `--set KEY=`, where `007` may be a name as well as a number.
    typed: Option<String>,
    origin: String,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    entries: Vec<Entry>,
    asked: Vec<Asked>,
}

/// A key that a component has read, and what it takes.
#[derive(Clone, Debug)]
pub(crate) struct Asked {
    pub(crate) key: &'static str,
    pub(crate) schema: Schema,
    /// In words.
    pub(crate) expected: String,
}

/// An enum that a setting names.
pub(crate) trait Choice: Copy + 'static {
    const ALL: &'static [Self];

    fn name(self) -> &'static str;

    fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|choice| choice.name().eq_ignore_ascii_case(name.trim()))
    }

    fn names() -> String {
        Self::ALL.iter().map(|choice| choice.name()).collect::<Vec<_>>().join(", ")
    }
}

impl Settings {
    /// Applies `KEY=VALUE` from the command line. Strings need no quotes.
    pub(crate) fn set(&mut self, assignment: &str) -> Result<()> {
        let Some((key, text)) = assignment.split_once('=').filter(|(key, _)| !key.trim().is_empty()) else {
            return Err(Error::Usage(format!(
                "--set {assignment}: expected KEY=VALUE, as in train.steps=100"
            )));
        };
        let text = text.trim();
        let value = text.parse().unwrap_or_else(|_| match text.parse() {
            // `.5` and `1.` are numbers to everyone but TOML.
            Ok(number) => Value::Float(number),
            Err(_) => Value::String(text.into()),
        });
        let origin = format!("--set {assignment}");
        self.insert(Entry { key: key.trim().into(), value, typed: Some(text.into()), origin });
        Ok(())
    }

    pub(crate) fn set_path(&mut self, key: &str, path: &Path) {
        let value = paths::to_text(path).into();
        self.insert(Entry { key: key.into(), value, typed: None, origin: "the command's files".into() });
    }

    /// As if it were typed as a list.
    pub(crate) fn set_paths(&mut self, key: &str, paths: &[PathBuf]) {
        let value = Value::Array(paths.iter().map(|path| paths::to_text(path).into()).collect());
        self.insert(Entry { key: key.into(), value, typed: None, origin: "the command's files".into() });
    }

    /// Lets every setting of `other` beat this one's.
    pub(crate) fn overlay(&mut self, other: Self) {
        other.entries.into_iter().for_each(|entry| self.insert(entry));
    }

    /// Drops every setting but `keys`.
    pub(crate) fn only(mut self, keys: &[&str]) -> Self {
        self.entries.retain(|entry| keys.contains(&entry.key.as_str()));
        self
    }

    pub(crate) fn without(mut self, keys: &[&str]) -> Self {
        self.entries.retain(|entry| !keys.contains(&entry.key.as_str()));
        self
    }

    pub(crate) fn into_asked(self) -> Vec<Asked> {
        self.asked
    }

    fn insert(&mut self, entry: Entry) {
        self.entries.retain(|earlier| earlier.key != entry.key);
        self.entries.push(entry);
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.entry(key).is_some()
    }

    pub(crate) fn is_from_command_line(&self, key: &str) -> bool {
        self.entry(key).is_some_and(|entry| entry.typed.is_some())
    }

    /// An error about `key`, pointing at where it was set.
    pub(crate) fn refuse(&self, key: &str, problem: impl Into<String>) -> Error {
        let origin = self.entry(key).map_or("(the default)".into(), |entry| entry.origin.clone());
        Error::Setting { key: key.into(), problem: problem.into(), origin }
    }

    fn take<T>(
        &mut self,
        key: &'static str,
        schema: Schema,
        expected: &str,
        read: impl Fn(&Entry) -> Option<T>,
    ) -> Result<Option<T>> {
        self.asked.push(Asked { key, schema, expected: expected.into() });
        let Some(entry) = self.entry(key) else { return Ok(None) };
        let found = || format!("expected {expected}, found the {} {}", entry.value.type_str(), entry.value);
        read(entry).map(Some).ok_or_else(|| self.refuse(key, found()))
    }

    pub(crate) fn count(&mut self, key: &'static str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let expected = format!("a whole number from {} to {}", range.start(), grouped(*range.end()));
        self.take(key, whole_schema(&range), &expected, |entry| {
            whole(&entry.value).filter(|count| range.contains(count))
        })
    }

    /// So many whole numbers as `lengths` allows.
    pub(crate) fn counts(
        &mut self,
        key: &'static str,
        lengths: RangeInclusive<usize>,
        range: RangeInclusive<usize>,
    ) -> Result<Option<Vec<usize>>> {
        let [lengths_text, range_text] =
            [&lengths, &range].map(|range| format!("{} to {}", range.start(), grouped(*range.end())));
        let schema = list_schema(whole_schema(&range), &lengths);
        self.take(
            key,
            schema,
            &format!("a list of {lengths_text} whole numbers from {range_text}"),
            |entry| {
                let list = entry.list().filter(|list| lengths.contains(&list.len()))?;
                list.iter().map(|value| whole(value).filter(|count| range.contains(count))).collect()
            },
        )
    }

    /// A finite number that `fits`.
    pub(crate) fn number(
        &mut self,
        key: &'static str,
        expected: &str,
        fits: fn(f64) -> bool,
    ) -> Result<Option<f64>> {
        self.take(key, json!({ "type": "number" }), expected, |entry| {
            finite(&entry.value).filter(|&number| fits(number))
        })
    }

    pub(crate) fn numbers<const N: usize>(
        &mut self,
        key: &'static str,
        expected: &str,
        fits: fn(f64) -> bool,
    ) -> Result<Option<[f64; N]>> {
        Ok(self
            .so_many_numbers(key, N, expected, fits)?
            .map(|numbers| std::array::from_fn(|index| numbers[index])))
    }

    pub(crate) fn so_many_numbers(
        &mut self,
        key: &'static str,
        len: usize,
        expected: &str,
        fits: fn(f64) -> bool,
    ) -> Result<Option<Vec<f64>>> {
        self.take(key, json!({ "type": "array", "items": { "type": "number" } }), expected, |entry| {
            let list = entry.list().filter(|list| list.len() == len)?;
            list.iter().map(|value| finite(value).filter(|&number| fits(number))).collect()
        })
    }

    pub(crate) fn flag(&mut self, key: &'static str) -> Result<Option<bool>> {
        self.take(key, json!({ "type": "boolean" }), "true or false", |entry| entry.value.as_bool())
    }

    pub(crate) fn text(&mut self, key: &'static str) -> Result<Option<String>> {
        self.take(key, json!({ "type": "string" }), "a string", |entry| entry.text().map(String::from))
    }

    pub(crate) fn choice<T: Choice>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.take(key, choice_schema::<T>(), &format!("one of {}", T::names()), |entry| {
            T::named(entry.text()?)
        })
    }

    pub(crate) fn choices<T: Choice>(&mut self, key: &'static str) -> Result<Option<Vec<T>>> {
        let schema = json!({ "type": "array", "items": choice_schema::<T>() });
        self.take(key, schema, &format!("a list with any of {}", T::names()), |entry| match entry.list() {
            Some(list) => list.iter().map(|value| T::named(value.as_str()?)).collect(),
            // The shell has eaten the quotes.
            None => entry.text()?.trim_matches(['[', ']']).split(',').map(T::named).collect(),
        })
    }

    pub(crate) fn path(&mut self, key: &'static str) -> Result<Option<PathBuf>> {
        self.take(key, json!({ "type": "string" }), "a path", |entry| to_path(entry.text()?))
    }

    pub(crate) fn paths(&mut self, key: &'static str) -> Result<Option<Vec<PathBuf>>> {
        let schema = json!({ "type": ["string", "array"], "items": { "type": "string" }, "minItems": 1 });
        self.take(key, schema, "a path or a list of paths", |entry| match &entry.value {
            Value::Array(list) if list.is_empty() => None,
            Value::Array(list) => list.iter().map(|value| to_path(value.as_str()?)).collect(),
            _ => {
                let text = entry.text()?;
                match text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
                    // The shell has eaten the quotes of a list.
                    Some(list) if entry.typed.is_some() => {
                        list.split(',').map(|item| to_path(item.trim())).collect()
                    }
                    _ => Some(vec![to_path(text)?]),
                }
            }
        })
    }

    pub(crate) fn size(&mut self, key: &'static str) -> Result<Option<usize>> {
        let schema = json!({ "type": ["string", "number"] });
        self.take(key, schema, "a size from 1 byte to 1 EiB, such as \"256 MiB\" or \"0.5g\"", |entry| {
            crate::size::parse(&entry.text().map_or_else(|| entry.value.to_string(), String::from))
        })
    }

    /// Refuses the first key that nobody asked for.
    pub(crate) fn finish(self) -> Result<()> {
        let asked: Vec<_> = self.asked.iter().map(|asked| asked.key).collect();
        let is_section =
            |key: &str| asked.iter().any(|asked| asked.split_once('.').is_some_and(|(head, _)| head == key));
        let is_known = |entry: &&Entry| {
            asked.contains(&entry.key.as_str()) || entry.value.is_table() && is_section(&entry.key)
        };
        let Some(Entry { key, .. }) = self.entries.iter().find(|entry| !is_known(entry)) else {
            return Ok(());
        };
        Err(self.refuse(key, format!("unknown key; {}", alternatives(key, &asked))))
    }
}

/// The one of the `valid` keys that `key` is a misspelling of, or else those that could stand in its place.
fn alternatives(key: &str, valid: &[&str]) -> String {
    let (section, name) = key.rsplit_once('.').unwrap_or(("", key));
    let typos = |known: &&&str| {
        let (known_section, known_name) = known.rsplit_once('.').unwrap_or(("", known));
        (
            strsim::damerau_levenshtein(&name.to_lowercase(), known_name),
            strsim::damerau_levenshtein(section, known_section),
        )
    };
    if let Some(nearest) =
        valid.iter().min_by_key(typos).filter(|nearest| typos(nearest).0 <= (name.len() / 4).min(2))
    {
        return format!("the nearest valid key is {nearest}");
    }
    let mut own: Vec<_> =
        valid.iter().filter_map(|known| known.strip_prefix(section)?.strip_prefix('.')).collect();
    let mut lead = format!("[{section}] of this model has the keys");
    if own.is_empty() {
        own =
            valid.iter().map(|known| known.split_once('.').map_or(*known, |(section, _)| section)).collect();
        lead = "the top level has".into();
    }
    own.sort_unstable();
    own.dedup();
    format!("{lead} {}", own.join(", "))
}

impl Entry {
    fn text(&self) -> Option<&str> {
        self.value.as_str().or(self.typed.as_deref())
    }

    /// On the command line it needs no brackets.
    fn list(&self) -> Option<Vec<Value>> {
        let unbracketed = || format!("[{}]", self.typed.as_ref()?).parse::<Value>().ok()?.as_array().cloned();
        self.value.as_array().cloned().or_else(unbracketed)
    }
}

fn whole_schema(range: &RangeInclusive<usize>) -> Schema {
    json!({ "type": "integer", "minimum": range.start(), "maximum": range.end() })
}

fn list_schema(items: Schema, lengths: &RangeInclusive<usize>) -> Schema {
    json!({ "type": "array", "items": items, "minItems": lengths.start(), "maxItems": lengths.end() })
}

fn choice_schema<T: Choice>() -> Schema {
    json!({ "enum": T::ALL.iter().map(|choice| choice.name()).collect::<Vec<_>>() })
}

fn whole(value: &Value) -> Option<usize> {
    match *value {
        Value::Float(number) if number.fract() == 0.0 && number.abs() < 1e15 => {
            usize::try_from(number as i64).ok()
        }
        _ => usize::try_from(value.as_integer()?).ok(),
    }
}

fn finite(value: &Value) -> Option<f64> {
    value.as_float().or(value.as_integer().map(|whole| whole as f64)).filter(|number| number.is_finite())
}

/// No shell expands the `~` in a file or after `KEY=`.
fn to_path(text: &str) -> Option<PathBuf> {
    match text.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => Some(home.join(paths::from_text(rest))),
        None => (!text.is_empty()).then(|| paths::from_text(text)),
    }
}

#[cfg(test)]
mod tests;
