//! The servers that can be recognised on the wire, and the habits that change how their streams are read.

use strum::IntoStaticStr;

use crate::event::Operation;

#[derive(Clone, Copy, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Provider {
    #[strum(serialize = "llama.cpp")]
    LlamaCpp,
    Ollama,
    Sglang,
    #[strum(serialize = "tensorrt_llm")]
    TensorRtLlm,
    Vllm,
}

impl Provider {
    pub(super) fn from_server_header(server: &str) -> Option<Self> {
        server.eq_ignore_ascii_case("llama.cpp").then_some(Self::LlamaCpp)
    }

    pub(super) fn from_fingerprint(fingerprint: &str) -> Option<Self> {
        match fingerprint.split_once('-') {
            None if fingerprint == "fp_ollama" => Some(Self::Ollama),
            Some(("vllm", _)) => Some(Self::Vllm),
            // A build number and a commit, as in `b9222-3c585b3`.
            Some((build, _)) => build.strip_prefix('b')?.parse::<u32>().ok().map(|_| Self::LlamaCpp),
            None => None,
        }
    }

    /// Whether an event with empty text stands for a token that has no text yet.
    pub(super) fn sends_textless_tokens(self, operation: Operation) -> bool {
        match self {
            Self::TensorRtLlm | Self::Vllm => true,
            Self::Sglang => operation == Operation::TextCompletion,
            Self::LlamaCpp | Self::Ollama => false,
        }
    }

    /// Whether a role-only event waits for the model's first output.
    pub(super) fn opens_with_first_output(self) -> bool {
        matches!(self, Self::LlamaCpp | Self::Sglang | Self::TensorRtLlm | Self::Vllm)
    }

    /// Whether a choice's finish event waits until all choices have ended.
    pub(super) fn holds_finishes(self, operation: Operation) -> bool {
        self == Self::Sglang && operation == Operation::Chat
    }

    /// Whether a usage object covers one choice, and never the whole reply.
    pub(super) fn counts_by_choice(self) -> bool {
        self == Self::LlamaCpp
    }
}
