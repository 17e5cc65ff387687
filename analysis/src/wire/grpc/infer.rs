//! The messages of `ModelInfer` and `ModelStreamInfer`, by the field numbers of Triton's `grpc_service.proto`.
//!
//! Each model names its own tensors. Those read here are the convention of the vLLM and TensorRT-LLM back ends.

use std::mem;
use std::sync::Arc;

use serde_json::Value;

use super::protobuf::{Schema, Take, packed};
use super::tensor::{Datatype, Tensor};

/// For a name, an id, a shape or a parameter.
const MAX_WORD: usize = 1 << 10;
/// For the values of one tensor.
const MAX_CONTENTS: usize = 16 << 10;
/// In its place for the prompt and the output, while a tokenizer may want them.
const MAX_TAPPED_TEXT: usize = 1 << 20;

/// Tensors and parameters.
#[rustfmt::skip]
const NAMES: [&str; 22] = [
    "text_input", "input_ids", "stream", "streaming", "sampling_parameters",
    "max_tokens", "request_output_len", "n", "num_return_sequences", "temperature", "top_p", "runtime_top_p",
    "guided_decoding_guide_type", "triton_enable_empty_final_response",
    "text_output", "output_ids", "sequence_index", "finish_reason", "num_input_tokens", "num_output_tokens",
    "triton_final_response", "stop",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Request,
    Response,
    /// An error, or a `Response`.
    StreamResponse,
    /// One of those two, on a call whose method is unknown.
    AnyResponse,
    Tensor,
    Contents,
    NamedParameter,
    Parameter,
}

pub(super) struct Infer {
    pub(super) root: Part,
    /// What a plain `Response` would begin with.
    asked_model: Option<Arc<[u8]>>,
    is_tapped: bool,
    pub(super) model: Vec<u8>,
    pub(super) id: Vec<u8>,
    pub(super) is_error: bool,
    /// Wanted or not.
    pub(super) tensor_count: u64,
    has_untyped_tensor: bool,
    raw_count: u64,
    /// Those that are wanted, each name once.
    tensors: Vec<Tensor>,
    parameters: Vec<(&'static str, Value)>,
    tensor: Tensor,
    parameter: (Option<&'static str>, Value),
}

impl Infer {
    pub(super) fn new(root: Part, asked_model: Option<Arc<[u8]>>, is_tapped: bool) -> Self {
        Self {
            root,
            asked_model,
            is_tapped,
            model: Vec::new(),
            id: Vec::new(),
            is_error: false,
            tensor_count: 0,
            has_untyped_tensor: false,
            raw_count: 0,
            tensors: Vec::new(),
            parameters: Vec::new(),
            tensor: Tensor::default(),
            parameter: (None, Value::Null),
        }
    }

    /// Every message begins with its first or second field, which has a length.
    pub(super) fn may_begin_with(bytes: &[u8]) -> bool {
        matches!(bytes, [0x0a | 0x12, ..])
    }

    /// Whether it has the marks of an inference request, for a call whose method is unknown.
    pub(super) fn is_request(&self) -> bool {
        !self.model.is_empty() && self.tensor_count > 0 && !self.has_untyped_tensor
    }

    pub(super) fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|tensor| tensor.name == Some(name))
    }

    /// All of a tensor's values, if they could be kept.
    pub(super) fn values(&self, name: &str) -> Option<&[Value]> {
        self.tensor(name).filter(|tensor| !tensor.is_cut && !tensor.values.is_empty()).map(|tensor| &*tensor.values)
    }

    /// A tensor's first value, or else a parameter.
    pub(super) fn value(&self, name: &str) -> Option<&Value> {
        let parameter = || self.parameters.iter().find(|(own, _)| *own == name).map(|(_, value)| value);
        self.values(name).and_then(<[Value]>::first).or_else(parameter)
    }

    pub(super) fn flag(&self, name: &str) -> Option<bool> {
        self.value(name)?.as_bool()
    }

    pub(super) fn buffered(&self) -> usize {
        let tensors = self.tensors.iter().chain([&self.tensor]).map(|it| size_of_val(&*it.values) + it.text);
        self.model.len() + self.id.len() + MAX_WORD * self.parameters.len() + tensors.sum::<usize>()
    }

    fn room_for(&self, tensor: &Tensor) -> Take<Part> {
        let limit = match tensor.name {
            // Only their shape matters.
            None | Some("input_ids" | "output_ids") => return Take::Nothing,
            Some("text_input" | "text_output") if self.is_tapped => MAX_TAPPED_TEXT,
            Some(_) => MAX_CONTENTS,
        };
        Take::Bytes(limit.saturating_sub(tensor.text))
    }

    /// The tensor whose raw contents are being read.
    fn raw_tensor(&self) -> Option<usize> {
        self.tensors.iter().position(|tensor| tensor.place == self.raw_count && tensor.values.is_empty())
    }
}

impl Schema for Infer {
    type Part = Part;

    fn root(&self) -> Part {
        self.root
    }

    fn meet(&mut self, within: Part, field: u64) -> Take<Part> {
        match (within, field) {
            (Part::AnyResponse | Part::StreamResponse, 2) => {
                self.root = Part::StreamResponse;
                Take::Inside(Part::Response)
            }
            (Part::Request | Part::Response, 4) => Take::Inside(Part::NamedParameter),
            (Part::Request | Part::Response, 5) => Take::Inside(Part::Tensor),
            (Part::Request, 7) | (Part::Response, 6) => {
                self.raw_count += 1;
                self.raw_tensor().map_or(Take::Nothing, |place| self.room_for(&self.tensors[place]))
            }
            (Part::Tensor, 5) => Take::Inside(Part::Contents),
            (Part::Contents, _) => self.room_for(&self.tensor),
            (Part::NamedParameter, 2) => Take::Inside(Part::Parameter),
            // An error can quote the prompt. That it is not empty is all that is kept.
            (Part::StreamResponse, 1) => Take::Bytes(1),
            (Part::Request | Part::Response, 1 | 3)
            | (Part::AnyResponse | Part::NamedParameter, 1)
            | (Part::Tensor, 1..=3)
            | (Part::Parameter, 3 | 4) => Take::Bytes(MAX_WORD),
            _ => Take::Nothing,
        }
    }

    fn varint(&mut self, within: Part, field: u64, value: u64) {
        match (within, field) {
            (Part::Tensor, 3) => self.tensor.add_dimensions([value]),
            (Part::Contents, _) if self.tensor.name.is_some() => self.tensor.read_varint(field, value),
            (Part::Parameter, 1) => self.parameter.1 = (value != 0).into(),
            (Part::Parameter, 2 | 5) => self.parameter.1 = value.cast_signed().into(),
            _ => {}
        }
    }

    fn bytes(&mut self, within: Part, field: u64, kept: &[u8], is_whole: bool) {
        let name = || NAMES.into_iter().find(|name| name.as_bytes() == kept);
        match (within, field) {
            (Part::AnyResponse, _) if self.asked_model.as_deref() == Some(kept) => {
                (self.root, self.model) = (Part::Response, kept.into());
            }
            (Part::AnyResponse | Part::StreamResponse, _) => {
                (self.root, self.is_error) = (Part::StreamResponse, !kept.is_empty());
            }
            (Part::Request | Part::Response, 1) => self.model = kept.into(),
            (Part::Request | Part::Response, 3) => self.id = kept.into(),
            (Part::Request | Part::Response, _) => {
                if let Some(tensor) = self.raw_tensor().map(|place| &mut self.tensors[place]) {
                    tensor.read_raw(kept);
                    tensor.is_cut |= !is_whole;
                }
            }
            (Part::Tensor, 1) => self.tensor.name = name(),
            (Part::Tensor, 2) => self.tensor.datatype = Datatype::named(kept),
            (Part::Tensor, _) => self.tensor.add_dimensions(packed(kept)),
            (Part::Contents, _) if is_whole => self.tensor.read_typed(field, kept),
            (Part::Contents, _) => self.tensor.is_cut = true,
            (Part::NamedParameter, _) => self.parameter.0 = name(),
            (Part::Parameter, 3) => self.parameter.1 = String::from_utf8_lossy(kept).into(),
            (Part::Parameter, _) => self.parameter.1 = kept.try_into().ok().map(f64::from_le_bytes).into(),
        }
    }

    fn leave(&mut self, part: Part) {
        match part {
            Part::Tensor => {
                self.tensor_count += 1;
                let tensor = Tensor { place: self.tensor_count, ..mem::take(&mut self.tensor) };
                self.has_untyped_tensor |= tensor.datatype.is_none();
                if tensor.name.is_some_and(|name| self.tensor(name).is_none()) {
                    self.tensors.push(tensor);
                }
            }
            Part::NamedParameter => {
                if let (Some(name), value) = mem::take(&mut self.parameter) {
                    self.parameters.retain(|(own, _)| *own != name);
                    self.parameters.push((name, value));
                }
            }
            _ => {}
        }
    }
}
