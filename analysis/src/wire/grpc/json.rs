//! A message as the JSON that Triton's `generate` routes have for the same tensors, so that one dialect reads both.

use serde_json::{Map, Value};

use super::infer::Infer;
use super::tensor::Tensor;

/// Each setting, with its name in TensorRT-LLM's inner model.
const SETTINGS: [(&str, &str); 5] = [
    ("stream", "streaming"),
    ("max_tokens", "request_output_len"),
    ("n", "num_return_sequences"),
    ("temperature", "temperature"),
    ("top_p", "runtime_top_p"),
];

pub(super) type Document = Map<String, Value>;

pub(super) fn question(request: &Infer) -> Document {
    let settings = SETTINGS.map(|(name, other)| (name, request.value(name).or(request.value(other)).cloned()));
    let grouped = request.value("sampling_parameters").and_then(|json| serde_json::from_str(json.as_str()?).ok());
    let others = [
        ("model", text(&request.model)),
        ("text_input", request.values("text_input").and_then(only).cloned()),
        ("sampling_parameters", grouped),
        ("grammar", request.value("guided_decoding_guide_type").cloned()),
    ];
    document(settings.into_iter().chain(others))
}

/// `input_ids` is the length of the request's tensor of that name.
pub(super) fn answer(response: &Infer, input_ids: Option<u64>, is_streamed: bool) -> Document {
    let values = |name| response.values(name).map(Value::from);
    // In a reply that is not streamed they may begin with the prompt's.
    let output_ids = response.tensor("output_ids").and_then(Tensor::sequence_length).filter(|_| is_streamed);
    // Other servers speak this protocol too, and the dialect takes `model_name` for Triton's mark.
    let is_triton = response.flag("triton_final_response").is_some();
    document([
        ("id", text(&response.id)),
        ("model_name", text(&response.model).filter(|_| is_triton)),
        ("text_output", values("text_output")),
        ("sequence_index", response.value("sequence_index").cloned()),
        ("finish_reason", values("finish_reason")),
        ("num_input_tokens", values("num_input_tokens").or(input_ids.map(Value::from))),
        ("num_output_tokens", values("num_output_tokens").or(output_ids.map(|count| [count].into()))),
    ])
}

/// With the line end that a stream needs.
pub(super) fn line(document: &Document) -> Vec<u8> {
    let mut line = serde_json::to_vec(document).unwrap_or_default();
    line.push(b'\n');
    line
}

fn document<'a>(members: impl IntoIterator<Item = (&'a str, Option<Value>)>) -> Document {
    members.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

fn text(bytes: &[u8]) -> Option<Value> {
    (!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes).into())
}

fn only(values: &[Value]) -> Option<&Value> {
    values.first().filter(|_| values.len() == 1)
}
