//! The `traceparent` header of W3C Trace Context.

use crate::{ParentSpan, SpanId, TraceId};

pub(super) fn parse(value: &str) -> Option<(TraceId, ParentSpan)> {
    let mut fields = value.split('-');
    let mut hex = |digits: usize| {
        let field = fields.next()?;
        let valid = field.len() == digits && field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        u128::from_str_radix(field, 16).ok().filter(|_| valid)
    };
    let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    // Later versions may add fields, and keep these four.
    let known_shape = version != 0xff && (version > 0 || fields.next().is_none());
    (known_shape && trace != 0 && span != 0)
        .then_some((TraceId(trace), ParentSpan { span_id: SpanId(span as u64), sampled: flags & 1 == 1 }))
}
