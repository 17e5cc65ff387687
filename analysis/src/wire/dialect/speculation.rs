//! The counts of speculative decoding, under the names that vLLM, SGLang and TensorRT-LLM give them.

use serde::Deserialize;

use super::json::Member;
use crate::event::Speculation;

/// The members that [`read`] needs, and then `$more`.
macro_rules! with_speculation {
    ($($more:literal),* $(,)?) => {
        &[
            "num_spec_steps", "num_accepted_draft_tokens", "num_draft_tokens",
            "total_accepted_draft_tokens", "total_draft_tokens",
            "spec_verify_ct", "spec_num_correct_drafts", "spec_num_proposed_drafts",
            "spec_accept_token_num", "spec_draft_token_num",
            $($more),*
        ]
    };
}
pub(super) use with_speculation;

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Counts<'a> {
    // vLLM's. TensorRT-LLM shares the first.
    num_spec_steps: Member<'a>,
    num_accepted_draft_tokens: Member<'a>,
    num_draft_tokens: Member<'a>,
    // TensorRT-LLM's.
    total_accepted_draft_tokens: Member<'a>,
    total_draft_tokens: Member<'a>,
    // SGLang's, and two older names.
    spec_verify_ct: Member<'a>,
    spec_num_correct_drafts: Member<'a>,
    spec_num_proposed_drafts: Member<'a>,
    spec_accept_token_num: Member<'a>,
    spec_draft_token_num: Member<'a>,
}

/// Reads the object that holds the counts, or adds up an array that has one for each choice.
pub(super) fn read(holder: Member<'_>) -> Option<Speculation> {
    holder.each::<Counts>()?.iter().filter_map(Counts::speculation).reduce(Speculation::plus)
}

impl Counts<'_> {
    fn speculation(&self) -> Option<Speculation> {
        let first = |members: &[Member]| members.iter().find_map(|member| member.scalar());
        Some(Speculation {
            steps: first(&[self.num_spec_steps, self.spec_verify_ct]).filter(|steps| *steps > 0)?,
            accepted: first(&[
                self.num_accepted_draft_tokens,
                self.total_accepted_draft_tokens,
                self.spec_num_correct_drafts,
                self.spec_accept_token_num,
            ])?,
            drafted: first(&[
                self.num_draft_tokens,
                self.total_draft_tokens,
                self.spec_num_proposed_drafts,
                self.spec_draft_token_num,
            ]),
        })
    }
}
