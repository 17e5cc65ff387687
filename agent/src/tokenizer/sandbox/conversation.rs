//! A chat request's messages, put in the shape in which vLLM and SGLang give them to a template.

use minijinja::Value;
use minijinja::value::ValueKind;

/// How a template expects a message's content.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ContentFormat {
    String,
    Parts,
    Either,
}

/// `None` if a message holds more than text: the tokens of an image or a sound depend on the model's encoder.
pub(super) fn prepare(message: &Value, format: ContentFormat, joiner: char) -> Option<Value> {
    let texts = texts(message)?;
    let has_parts = member(message, "content").is_some_and(|content| content.kind() == ValueKind::Seq);
    let content = if format == ContentFormat::Parts || (format == ContentFormat::Either && has_parts) {
        texts.iter().map(|text| Value::from_pairs([("type", "text"), ("text", text)])).collect()
    } else {
        texts.join(&joiner.to_string()).into()
    };
    let message = with(message, "content", content)?;
    match member(&message, "tool_calls") {
        Some(calls) => {
            let calls = calls.try_iter().ok()?.map(|call| with_parsed_arguments(&call).unwrap_or(call));
            with(&message, "tool_calls", calls.collect())
        }
        None => Some(message),
    }
}

pub(super) fn texts(message: &Value) -> Option<Vec<String>> {
    let text = |part: Value| {
        let text = ["text", "refusal", "thinking"].iter().find_map(|name| member(&part, name)).unwrap_or(part);
        text.as_str().map(str::to_owned)
    };
    match member(message, "content") {
        None => Some(Vec::new()),
        Some(parts) if parts.kind() == ValueKind::Seq => parts.try_iter().ok()?.map(text).collect(),
        Some(content) => Some(vec![text(content)?]),
    }
}

/// `null` counts as absent.
pub(super) fn member(object: &Value, name: &str) -> Option<Value> {
    object.get_attr(name).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

pub(super) fn members(object: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    object.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

/// Arguments are a string on the wire, and an object to a template.
fn with_parsed_arguments(call: &Value) -> Option<Value> {
    let function = member(call, "function")?;
    let arguments = serde_json::from_str(member(&function, "arguments")?.as_str()?).ok()?;
    with(call, "function", with(&function, "arguments", arguments)?)
}

fn with(object: &Value, name: &str, value: Value) -> Option<Value> {
    (object.kind() == ValueKind::Map).then(|| Value::from_pairs(members(object).chain([(name.into(), value)])))
}
