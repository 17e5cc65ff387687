//! What to tell the operator about a shim that does not trace. The shim itself stays off its server's output.

use tokenprobe_abi::shim::Passive;

pub(super) fn remedy(reason: Passive) -> String {
    match reason {
        Passive::UnknownLevel => "the server's TOKENPROBE_SHIM_LEVEL is none of off, light and full".into(),
        Passive::CuptiMissing => {
            "it could not load CUPTI; start the server with TOKENPROBE_CUPTI_PATH set to a libcupti.so.12 or .13".into()
        }
        Passive::CuptiIncomplete => {
            "the library that it took for CUPTI lacks a function; check the server's TOKENPROBE_CUPTI_PATH".into()
        }
        Passive::CuptiVersion(130_000) => {
            "CUPTI 13.0.0 can crash when it is flushed; give the server CUPTI 13.0 Update 1 (13.0.85) or later".into()
        }
        Passive::CuptiVersion(version) => {
            format!("the server's CUPTI has API version {version}; give it one from CUDA 12.6 to 13.x")
        }
        Passive::Held => "another profiler or a debugger holds CUPTI; start the server without it".into(),
        Passive::CuptiFailed(result) => {
            format!("CUPTI returned error {result}; check that the server has a GPU, and a driver as new as its CUPTI")
        }
        Passive::CuptiFatal => {
            "CUPTI has shut down, after a fatal error or at a profiler's wish; restart the server to trace again".into()
        }
        Passive::TakenOver => {
            "a profiler such as torch.profiler took CUPTI's records; restart the server to trace again".into()
        }
        Passive::BuffersExhausted => {
            "CUPTI stopped giving its buffers back; restart the server, with TOKENPROBE_SHIM_LEVEL=light".into()
        }
        Passive::TooCostly => {
            "CUPTI came to take most of a core; restart the server, with TOKENPROBE_SHIM_LEVEL=light or CUPTI 13.5"
                .into()
        }
        Passive::Panicked => "it met a bug of its own; TOKENPROBE_SHIM_DEBUG=1 in the server shows which".into(),
    }
}
