//! The first values of a tensor that has a known name, as the JSON that Triton's `generate` routes would make of them.

use serde_json::Value;

use super::protobuf::packed;
use crate::event::MAX_CHOICES;

/// One more than there may be choices, so that too many are refused.
const MAX_VALUES: usize = MAX_CHOICES as usize + 1;
const MAX_DIMENSIONS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Datatype {
    Bool,
    Int32,
    Uint32,
    Int64,
    Fp32,
    Fp64,
    Bytes,
    /// One that no setting or count has.
    Other,
}

impl Datatype {
    pub(super) fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"BOOL" => Self::Bool,
            b"INT32" => Self::Int32,
            b"UINT32" => Self::Uint32,
            b"INT64" | b"UINT64" => Self::Int64,
            b"FP32" => Self::Fp32,
            b"FP64" => Self::Fp64,
            b"BYTES" => Self::Bytes,
            b"INT8" | b"INT16" | b"UINT8" | b"UINT16" | b"FP16" | b"BF16" => Self::Other,
            _ => return None,
        })
    }
}

#[derive(Default)]
pub(super) struct Tensor {
    /// Among the message's tensors, which is how its raw contents are found.
    pub(super) place: u64,
    /// Absent unless it is wanted.
    pub(super) name: Option<&'static str>,
    pub(super) datatype: Option<Datatype>,
    pub(super) shape: Vec<u64>,
    pub(super) values: Vec<Value>,
    /// It had more than could be kept.
    pub(super) is_cut: bool,
    /// The length of its strings.
    pub(super) text: usize,
}

impl Tensor {
    pub(super) fn add_dimensions(&mut self, dimensions: impl IntoIterator<Item = u64>) {
        self.shape.extend(dimensions.into_iter().take(MAX_DIMENSIONS - self.shape.len()));
    }

    /// The number of token ids, if it holds one sequence of them.
    pub(super) fn sequence_length(&self) -> Option<u64> {
        let (length, outer) = self.shape.split_last()?;
        (outer.iter().all(|size| *size == 1) && u32::try_from(*length).is_ok()).then_some(*length)
    }

    /// One of `raw_input_contents` or `raw_output_contents`.
    pub(super) fn read_raw(&mut self, mut bytes: &[u8]) {
        match self.datatype {
            Some(Datatype::Bool) => self.add(bytes.iter().map(|byte| *byte != 0)),
            Some(Datatype::Int32) => self.add(bytes.as_chunks().0.iter().map(|it| i32::from_le_bytes(*it))),
            Some(Datatype::Uint32) => self.add(bytes.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it))),
            Some(Datatype::Int64) => self.add(bytes.as_chunks().0.iter().map(|it| i64::from_le_bytes(*it))),
            Some(Datatype::Fp32) => self.read_typed(6, bytes),
            Some(Datatype::Fp64) => self.read_typed(7, bytes),
            Some(Datatype::Bytes) => {
                while let Some((length, rest)) = bytes.split_first_chunk()
                    && let Some((text, rest)) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)
                {
                    self.read_typed(8, text);
                    bytes = rest;
                }
                self.is_cut |= !bytes.is_empty();
            }
            Some(Datatype::Other) | None => {}
        }
    }

    /// A field of `InferTensorContents` that is not a lone varint.
    pub(super) fn read_typed(&mut self, field: u64, bytes: &[u8]) {
        // By way of its digits, so that 0.7 stays 0.7.
        let widen = |bytes: &[u8; 4]| f32::from_le_bytes(*bytes).to_string().parse::<f64>().ok();
        match field {
            1..=5 => packed(bytes).for_each(|value| self.read_varint(field, value)),
            6 => self.add(bytes.as_chunks().0.iter().map(widen)),
            7 => self.add(bytes.as_chunks().0.iter().map(|it| f64::from_le_bytes(*it))),
            8 => {
                self.text += bytes.len();
                self.add([String::from_utf8_lossy(bytes)]);
            }
            _ => {}
        }
    }

    pub(super) fn read_varint(&mut self, field: u64, value: u64) {
        match field {
            1 => self.add([value != 0]),
            2..=5 => self.add([value.cast_signed()]),
            _ => {}
        }
    }

    fn add(&mut self, values: impl IntoIterator<Item = impl Into<Value>>) {
        self.values.extend(values.into_iter().take(MAX_VALUES - self.values.len()).map(Into::into));
    }
}
