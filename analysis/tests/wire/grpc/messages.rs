//! Messages of Triton's `grpc_service.proto`.

use crate::http2::peers::{data, varint};

pub(super) const INFER: &str = "/inference.GRPCInferenceService/ModelInfer";
pub(super) const STREAM_INFER: &str = "/inference.GRPCInferenceService/ModelStreamInfer";

pub(super) fn field(number: u64, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [varint(number << 3 | 2), varint(bytes.as_ref().len() as u64), bytes.as_ref().to_vec()].concat()
}

pub(super) fn prefixed(is_compressed: bool, message: &[u8]) -> Vec<u8> {
    [&[u8::from(is_compressed)][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

#[derive(Clone, Default)]
pub(super) struct Message {
    is_response: bool,
    /// Whether the values are in the tensors, and not raw.
    is_typed: bool,
    head: Vec<u8>,
    raw: Vec<u8>,
}

impl Message {
    pub(super) fn blank(id: &str, is_response: bool, is_typed: bool) -> Self {
        Self { is_response, is_typed, head: [field(1, "m"), field(3, id)].concat(), raw: Vec::new() }
    }

    pub(super) fn request(id: &str) -> Self {
        Self::blank(id, false, false).texts("text_input", &["hunter2"])
    }

    pub(super) fn response(id: &str) -> Self {
        Self::blank(id, true, false)
    }

    /// As Triton sends it.
    pub(super) fn token(id: &str, is_final: bool) -> Self {
        Self::response(id).parameter("triton_final_response", is_final).texts("text_output", &["hunter2"])
    }

    pub(super) fn parameter(mut self, name: &str, value: bool) -> Self {
        self.head.extend(field(4, [field(1, name), field(2, [1 << 3, value.into()])].concat()));
        self
    }

    pub(super) fn texts(self, name: &str, texts: &[&str]) -> Self {
        let raw = texts.iter().flat_map(|text| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat());
        self.tensor(name, "BYTES", texts.len(), texts.iter().flat_map(|text| field(8, text)).collect(), raw.collect())
    }

    pub(super) fn numbers(self, name: &str, numbers: &[u32]) -> Self {
        let packed: Vec<u8> = numbers.iter().flat_map(|number| varint((*number).into())).collect();
        let raw = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
        self.tensor(name, "INT32", numbers.len(), field(2, packed), raw)
    }

    pub(super) fn fraction(self, name: &str, value: f32) -> Self {
        self.tensor(name, "FP32", 1, field(6, value.to_le_bytes()), value.to_le_bytes().into())
    }

    pub(super) fn flag(self, name: &str, value: bool) -> Self {
        self.tensor(name, "BOOL", 1, vec![1 << 3, value.into()], vec![value.into()])
    }

    pub(super) fn tensor(mut self, name: &str, datatype: &str, length: usize, typed: Vec<u8>, raw: Vec<u8>) -> Self {
        let mut tensor =
            [field(1, name), field(2, datatype), field(3, [vec![1], varint(length as u64)].concat())].concat();
        if self.is_typed {
            tensor.extend(field(5, typed));
        } else {
            self.raw.extend(field(if self.is_response { 6 } else { 7 }, raw));
        }
        self.head.extend(field(5, tensor));
        self
    }

    /// As in a `ModelInfer`.
    pub(super) fn bare(&self) -> Vec<u8> {
        [&*self.head, &*self.raw].concat()
    }

    /// As in a `ModelStreamInfer`.
    pub(super) fn encoded(&self) -> Vec<u8> {
        if self.is_response { field(2, self.bare()) } else { self.bare() }
    }

    pub(super) fn on(&self, stream: u32) -> Vec<u8> {
        data(stream, prefixed(false, &self.encoded()))
    }
}

pub(super) fn error(stream: u32, id: &str) -> Vec<u8> {
    data(stream, prefixed(false, &[field(1, "cannot read hunter2"), field(2, field(3, id))].concat()))
}
