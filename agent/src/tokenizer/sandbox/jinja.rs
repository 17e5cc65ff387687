//! Jinja as Hugging Face's `transformers` sets it up for chat templates.

use std::collections::BTreeMap;
use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

/// For one rendering: as many instructions, or 64 times as many bytes.
const FUEL: u64 = 4_000_000;
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

pub(super) fn environment() -> Environment<'static> {
    let mut jinja = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    jinja.set_syntax(syntax.expect("the delimiters are the usual ones"));
    jinja.set_fuel(Some(FUEL));
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // As in Python, and unlike here by default, `none` is not: templates ask this of `tools`.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_filter("tojson", to_json);
    jinja.add_function("strftime_now", |format: &str| format_date(format, SystemTime::now()));
    jinja.add_function("raise_exception", |_: Value| Err::<Value, _>(Error::from(ErrorKind::InvalidOperation)));
    jinja
}

/// `{% generation %}` marks a reply for training, and renders as its body.
pub(super) fn without_generation_tags(template: &str) -> String {
    let tags = template.split("{%").map(|rest| {
        let name = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match name {
            Some(name @ "generation") => rest.replacen(name, "if true", 1),
            Some(name @ "endgeneration") => rest.replacen(name, "endif", 1),
            _ => rest.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

/// Some templates tell the model today's date.
fn format_date(format: &str, now: SystemTime) -> String {
    let now = humantime::format_rfc3339_seconds(now).to_string();
    let month = MONTHS[now[5..7].parse().unwrap_or(1) - 1];
    let (day, time) = (&now[8..10], &now[11..19]);
    let fields = [
        ("%Y", &now[..4]),
        ("%m", &now[5..7]),
        ("%B", month),
        ("%b", &month[..3]),
        ("%d", day),
        ("%-d", day.trim_start_matches('0')),
        ("%H", &time[..2]),
        ("%M", &time[3..5]),
        ("%S", &time[6..]),
    ];
    fields.iter().fold(format.to_owned(), |text, (field, value)| text.replace(field, value))
}

/// Python's `json.dumps`. Jinja's own filter escapes for HTML, which would add tokens to every tool.
fn to_json(state: &mut State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let is_set = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (sort_keys, ensure_ascii) = (is_set("sort_keys")?, is_set("ensure_ascii")?);
    let mut json = Json { state, text: String::new(), indent, comma, colon, sort_keys, ensure_ascii };
    json.write(value, 0)?;
    Ok(json.text)
}

struct Json<'a, 'template, 'env> {
    state: &'a mut State<'template, 'env>,
    text: String,
    indent: Option<usize>,
    comma: String,
    colon: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

impl Json<'_, '_, '_> {
    const MAX_DEPTH: usize = 128;

    fn write(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let (open, close) = match value.kind() {
            _ if depth > Self::MAX_DEPTH => return Err(ErrorKind::BadSerialization.into()),
            ValueKind::Map => ("{", "}"),
            ValueKind::Seq | ValueKind::Iterable => ("[", "]"),
            _ => return self.write_scalar(value),
        };
        let mut items: Vec<_> = value.try_iter()?.collect();
        if self.sort_keys && value.kind() == ValueKind::Map {
            items =
                items.into_iter().map(|key| (key.to_string(), key)).collect::<BTreeMap<_, _>>().into_values().collect();
        }
        self.push(open)?;
        for (place, item) in items.iter().enumerate() {
            if place > 0 {
                self.push(&self.comma.clone())?;
            }
            self.break_line(depth + 1)?;
            if value.kind() == ValueKind::Map {
                self.write_scalar(&item.to_string().into())?;
                self.push(&self.colon.clone())?;
                self.write(&value.get_item(item)?, depth + 1)?;
            } else {
                self.write(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.break_line(depth)?;
        }
        self.push(close)
    }

    fn write_scalar(&mut self, value: &Value) -> Result<(), Error> {
        let json = serde_json::to_string(value).map_err(|_| ErrorKind::BadSerialization)?;
        if !self.ensure_ascii {
            return self.push(&json);
        }
        let escape = |unit| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        self.push(&json.encode_utf16().map(escape).collect::<String>())
    }

    fn break_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent else { return Ok(()) };
        let width = indent.saturating_mul(depth);
        self.state.consume_fuel(width as u64 / 64)?;
        self.push(&format!("\n{}", " ".repeat(width)))
    }

    fn push(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(1 + text.len() as u64 / 64)?;
        self.text.push_str(text);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn render(template: &str) -> Result<String, ErrorKind> {
        let tool: Value = serde_json::from_str(r#"{"z":"<é's>","a":[1,2.5,null,true],"e":{}}"#).unwrap();
        let context = Value::from_pairs([("tool", tool)]);
        environment().render_str(&without_generation_tags(template), context).map_err(|error| error.kind())
    }

    #[test]
    fn json_is_spelt_as_python_spells_it() {
        for (options, expected) in [
            ("", r#"{"z": "<é's>", "a": [1, 2.5, null, true], "e": {}}"#),
            ("separators=(',', ':'), sort_keys=true", r#"{"a":[1,2.5,null,true],"e":{},"z":"<é's>"}"#),
            ("ensure_ascii=True", r#"{"z": "<\u00e9's>", "a": [1, 2.5, null, true], "e": {}}"#),
            ("indent=1", "{\n \"z\": \"<é's>\",\n \"a\": [\n  1,\n  2.5,\n  null,\n  true\n ],\n \"e\": {}\n}"),
        ] {
            assert_eq!(render(&format!("{{{{ tool | tojson({options}) }}}}")).unwrap(), expected);
        }
    }

    #[test]
    fn blocks_methods_and_values_are_as_in_python() {
        let template = "  {% for key, _ in tool.items() %}\n{% if key == 'e' %}{% break %}{% endif %}\
            {%- generation -%} {{ (' ' + key).strip().upper() }}{% endgeneration %}{% endfor %}{{ [true, none, 'a'] }}\n";
        assert_eq!(render(template).unwrap(), "ZA[True, None, 'a']");
        assert_eq!(
            render("{{ none is iterable }} {{ tool is iterable }} {{ 1 is iterable }}").unwrap(),
            "False True False"
        );
    }

    #[test]
    fn a_template_cannot_take_unbounded_time_or_memory() {
        let doubling = |step| {
            format!("{{% set n = namespace(v='ab') %}}{{% for _ in range(60) %}}{{% set n.v = {step} %}}{{% endfor %}}")
        };
        for template in [
            "{% for _ in range(9999) %}{% for _ in range(9999) %}{{ 'a' * 999 }}{% endfor %}{% endfor %}".into(),
            "{{ tool | tojson(indent=99999999999) }}".into(),
            doubling("n.v ~ n.v"),
        ] {
            assert!(render(&template).is_err(), "{template}");
        }
    }

    #[test]
    fn the_date_is_spelt_as_strftime_spells_it() {
        let then = SystemTime::UNIX_EPOCH + Duration::from_secs(1_772_679_845);
        assert_eq!(format_date("%d %b %Y, %B %-d, %m %H:%M:%S", then), "05 Mar 2026, March 5, 03 03:04:05");
    }
}
