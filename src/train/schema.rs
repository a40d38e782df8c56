//! The config's JSON schema, and its reference page. Types and limits are those that the readers ask for.

use serde_json::{Map, Value, json};

use super::RunConfig;
use super::keys::{SECTIONS, Section};
use crate::config::{Asked, Settings};
use crate::models;

const INTRODUCTION: &str = "\
# Config

<!-- `leanburn schema --markdown` writes this page. The meanings are in src/train/keys.rs. -->

A config is a TOML file of at most 4 MiB, in UTF-8 or UTF-16. `--set KEY=VALUE` overrides the file, and the file overrides the
defaults. Strings need no quotes after `--set`. An unknown key is refused with its line, and with a near key or else the model's
own keys. Relative paths start at the working directory.

For completion and checks in an editor, run `leanburn schema > leanburn.schema.json`, and start the config with the line
`#:schema ./leanburn.schema.json`.
";

impl Section {
    fn is_for(&self, kind: &str) -> bool {
        self.kinds.is_empty() || self.kinds.contains(&kind)
    }
}

/// Each key of a model of this `kind`, with its default and its meaning.
fn documented(kind: &str) -> impl Iterator<Item = [&'static str; 3]> {
    SECTIONS.iter().filter(move |section| section.is_for(kind)).flat_map(|section| section.keys).copied()
}

/// docs/config.md.
pub(crate) fn page() -> String {
    let mut page = String::from(INTRODUCTION);
    for section in SECTIONS {
        let (_, least) =
            models::kinds().find(|(kind, _)| section.is_for(kind)).expect("a section is for some model");
        let asked = asked(&least);
        page += &format!(
            "\n## {}\n\n| Key | Takes | Default | Meaning |\n| --- | --- | --- | --- |\n",
            section.title
        );
        for [key, default, meaning] in section.keys {
            let expected = asked.iter().rfind(|asked| asked.key == *key).map_or("", |asked| &asked.expected);
            page += &format!("| `{key}` | {expected} | {default} | {meaning} |\n");
        }
    }
    page
}

/// Every key that a config may have besides these `assignments`, with the schema of its value.
fn asked(assignments: &[String]) -> Vec<Asked> {
    let mut settings = Settings::default();
    assignments
        .iter()
        .try_for_each(|assignment| settings.set(assignment))
        .and_then(|()| RunConfig::take(&mut settings))
        .expect("the defaults are valid");
    settings.into_asked()
}

pub(crate) fn schema() -> Value {
    let table = || json!({ "type": "object", "additionalProperties": false, "properties": {} });
    let (mut root, mut rules) = (table(), Vec::new());
    for (index, (kind, least)) in models::kinds().enumerate() {
        let mut own = Map::new();
        for Asked { key, schema: value, .. } in asked(&least) {
            let (mut properties, name) = (&mut root["properties"], key.rsplit('.').next().unwrap_or(key));
            if let Some((section, _)) = key.split_once('.') {
                if ["model", "data"].contains(&section) {
                    own.entry(section).or_insert_with(table)["properties"][name] = value.clone();
                }
                let sections = properties.as_object_mut().expect("a table");
                properties = &mut sections.entry(section).or_insert_with(table)["properties"];
            }
            let row = documented(kind).find(|row| row[0] == key);
            let words =
                row.map_or(String::new(), |[_, default, meaning]| format!("{meaning} Default: {default}."));
            merge(&mut properties[name], value, kind, &words);
        }
        // The first kind is the default.
        let required = |key| if index == 0 { Vec::new() } else { vec![key] };
        let model = json!({ "properties": { "kind": { "const": kind } }, "required": required("kind") });
        let condition = json!({ "properties": { "model": model }, "required": required("model") });
        rules.push(json!({ "if": condition, "then": { "properties": own } }));
    }
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    (root["title"], root["allOf"]) = ("leanburn config".into(), rules.into());
    root
}

/// A key that models share may differ between them. Its limits are then left to each model's rule.
fn merge(known: &mut Value, value: Value, kind: &str, words: &str) {
    match known["description"].as_str() {
        Some(earlier) if earlier.contains(words) => {}
        Some(earlier) => *known = json!({ "description": format!("{earlier}\n\nFor {kind}: {words}") }),
        None => {
            *known = value;
            known["description"] = words.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_page_in_the_docs_is_current() {
        assert!(
            page() == include_str!("../../docs/config.md"),
            "run `leanburn schema --markdown > docs/config.md`"
        );
    }

    #[test]
    fn the_manual_lists_exactly_the_keys_of_each_model() {
        for (kind, least) in models::kinds() {
            let read: BTreeSet<_> = asked(&least).into_iter().map(|asked| asked.key).collect();
            assert_eq!(documented(kind).map(|row| row[0]).collect::<BTreeSet<_>>(), read, "{kind}");
        }
    }

    #[test]
    fn the_manuals_defaults_are_the_programs() {
        for (kind, least) in models::kinds() {
            let read = |assignments: &[String]| {
                let mut settings = Settings::default();
                assignments.iter().for_each(|assignment| settings.set(assignment).unwrap());
                toml::to_string(&RunConfig::read(settings).unwrap()).unwrap()
            };
            let literal = |default: &'static str| {
                default.strip_prefix('`')?.strip_suffix('`').filter(|text| !text.contains('`'))
            };
            for (key, default) in
                documented(kind).filter_map(|[key, default, _]| Some((key, literal(default)?)))
            {
                let optimizer = if ["momentum", "dampening", "nesterov"].iter().any(|own| key.ends_with(own))
                {
                    "sgd"
                } else {
                    "adam"
                };
                let base = [least.clone(), vec![format!("optimizer.kind={optimizer}")]].concat();
                assert_eq!(read(&[&[format!("{key}={default}")], &base[..]].concat()), read(&base), "{key}");
            }
        }
    }
}
