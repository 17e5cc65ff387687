//! The servers that can be recognised on the wire, and the habits that change how their streams are read.

use strum::IntoStaticStr;

use crate::event::Operation;

#[derive(Clone, Copy, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Provider {
    Dynamo,
    /// A server with an API of its own.
    Generic,
    #[strum(serialize = "llama.cpp")]
    LlamaCpp,
    Ollama,
    Sglang,
    Tabby,
    #[strum(serialize = "tensorrt_llm")]
    TensorRtLlm,
    Tgi,
    Triton,
    Vllm,
}

impl Provider {
    pub(super) fn from_server_header(server: &str) -> Option<Self> {
        server.eq_ignore_ascii_case("llama.cpp").then_some(Self::LlamaCpp)
    }

    /// SGLang serves Ollama's API too, from a Python server that names itself.
    pub(super) fn ruled_out_by_server_header(server: &str) -> Option<Self> {
        ["uvicorn", "granian"].iter().any(|python| server.eq_ignore_ascii_case(python)).then_some(Self::Ollama)
    }

    pub(super) fn from_fingerprint(fingerprint: &str) -> Option<Self> {
        match fingerprint.split_once('-') {
            None if fingerprint == "fp_ollama" => Some(Self::Ollama),
            Some(("vllm", _)) => Some(Self::Vllm),
            // A version and a build, as in `3.3.4-sha-1a2b3c4` or `3.3.4-dev0-native`.
            Some((version, build)) if version.contains('.') => {
                (build.ends_with("native") || build.contains("sha-")).then_some(Self::Tgi)
            }
            // A build number and a commit, as in `b9222-3c585b3`.
            Some((build, _)) => build.strip_prefix('b')?.parse::<u32>().ok().map(|_| Self::LlamaCpp),
            None => None,
        }
    }

    /// Whether an event with empty text stands for a token that has no text yet.
    pub(super) fn sends_textless_tokens(self, operation: Operation) -> bool {
        match self {
            Self::TensorRtLlm | Self::Tgi | Self::Vllm => true,
            Self::Sglang => operation == Operation::TextCompletion,
            Self::Dynamo | Self::Generic | Self::LlamaCpp | Self::Ollama | Self::Tabby | Self::Triton => false,
        }
    }

    /// Whether every event with a choice is a token, even one that has only a role or a finish reason.
    pub(super) fn sends_only_tokens(self) -> bool {
        self == Self::Tgi
    }

    /// Whether a role-only event waits for the model's first output.
    pub(super) fn opens_with_first_output(self) -> bool {
        matches!(self, Self::Dynamo | Self::LlamaCpp | Self::Sglang | Self::TensorRtLlm | Self::Vllm)
    }

    /// Whether a choice's finish event waits until all choices have ended.
    pub(super) fn holds_finishes(self, operation: Operation) -> bool {
        self == Self::Sglang && operation == Operation::Chat
    }

    /// Whether a usage object covers one choice, and never the whole reply.
    pub(super) fn counts_by_choice(self) -> bool {
        self == Self::LlamaCpp
    }

    /// Whether the usage beside a choice's finish event covers only that choice.
    pub(super) fn streams_counts_by_choice(self) -> bool {
        self == Self::Tgi
    }
}
