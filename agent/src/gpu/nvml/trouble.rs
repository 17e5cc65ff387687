//! What becomes of a call that fails: its value is absent, a counter rises, and the log hears of the first only.

use std::fmt::Display;
use std::sync::{Arc, Once};

use nvml_wrapper::error::NvmlError;
use tracing::{debug, warn};

use crate::losses::{LossCounter, Losses, Stage};

#[derive(Clone)]
pub(super) struct Trouble {
    failed: LossCounter,
    warning: Arc<Once>,
}

impl Trouble {
    pub(super) fn new(losses: &Losses) -> Self {
        Self { failed: losses.counter(Stage::Gpu, "nvml_failed"), warning: Arc::new(Once::new()) }
    }

    pub(super) fn check<T>(&self, what: impl Display, result: Result<T, NvmlError>) -> Option<T> {
        use NvmlError::{FailedToLoadSymbol, FunctionNotFound, NoData, NoPermission, NotFound, NotSupported};
        match &result {
            // This GPU, driver or container has no such value, which is no fault.
            Ok(_) | Err(NotSupported | NoPermission | NotFound | NoData | FunctionNotFound | FailedToLoadSymbol(_)) => {
            }
            Err(error) => self.report(format_args!("cannot read {what}: {error}")),
        }
        result.ok()
    }

    pub(super) fn report(&self, what: impl Display) {
        self.failed.add(1);
        debug!("NVML: {what}");
        self.warning.call_once(|| {
            warn!("NVML: {what}. Tracing goes on without the GPU metrics concerned; `--log debug` shows further cases");
        });
    }
}
