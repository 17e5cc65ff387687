//! What a stretch of time cost in joules, from the GPUs' energy counters.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::kin::ServerKey;
use crate::Timestamp;
use crate::gpu::{EnergyReading, Interval};

const MAX_READINGS: usize = 1024;
/// How far from its readings a GPU's last known power is taken to hold.
const FRESH: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Meters {
    meters: BTreeMap<Arc<str>, Meter>,
    tenants: BTreeMap<ServerKey, Tenant>,
}

#[derive(Default)]
struct Meter {
    counter: u64,
    /// Millijoules since the first reading. Unlike the counter, it never falls.
    readings: VecDeque<(Timestamp, f64)>,
}

/// A server's GPUs, and the times at which it had requests.
#[derive(Default)]
struct Tenant {
    devices: Vec<Arc<str>>,
    live: Vec<Interval>,
}

impl Meters {
    pub(super) fn read(&mut self, reading: &EnergyReading) {
        let meter = self.meters.entry(reading.device.clone()).or_default();
        let total = match (meter.readings.back(), reading.millijoules.checked_sub(meter.counter)) {
            (Some(&(last, _)), _) if reading.at <= last => return,
            (Some(&(_, total)), Some(used)) => total + used as f64,
            // The counter was reset, and took with it what was used since the last reading.
            (Some(_), None) => meter.total_at(reading.at).unwrap_or_else(|| {
                meter.readings.clear();
                0.0
            }),
            (None, _) => 0.0,
        };
        if meter.readings.len() == MAX_READINGS {
            meter.readings.pop_front();
        }
        meter.counter = reading.millijoules;
        meter.readings.push_back((reading.at, total));
    }

    pub(super) fn note_tenant<'a>(
        &mut self,
        key: ServerKey,
        devices: impl Iterator<Item = &'a Arc<str>>,
        live: impl Iterator<Item = Interval>,
    ) {
        let mut devices: Vec<_> = devices.filter(|device| self.meters.contains_key(*device)).cloned().collect();
        devices.sort_unstable();
        devices.dedup();
        if devices.is_empty() {
            self.tenants.remove(&key);
        } else {
            self.tenants.insert(key, Tenant { devices, live: live.collect() });
        }
    }

    pub(super) fn keep_tenants(&mut self, keep: impl Fn(&ServerKey) -> bool) {
        self.tenants.retain(|key, _| keep(key));
    }

    pub(super) fn devices(&self, key: ServerKey) -> &[Arc<str>] {
        self.tenants.get(&key).map_or(&[], |tenant| &tenant.devices)
    }

    /// Whether a reading that will cover `at` is still to come.
    pub(super) fn awaits(&self, key: ServerKey, at: Timestamp) -> bool {
        let last_readings = self.devices(key).iter().filter_map(|device| self.meters.get(device)?.readings.back());
        last_readings.into_iter().any(|&(last, _)| last < at && at < last + FRESH)
    }

    /// A server's part of what a GPU used in `span`. Servers that had requests at the same time split it evenly.
    pub(super) fn joules(&self, key: ServerKey, device: &Arc<str>, span: Interval) -> Option<f64> {
        let meter = self.meters.get(device)?;
        let others = self.tenants.iter().filter(|(other, tenant)| **other != key && tenant.devices.contains(device));
        let mut edges = vec![(span.end, 0)];
        for live in others.flat_map(|(_, tenant)| &tenant.live) {
            if live.start < span.end && span.start < live.end {
                edges.extend([(live.start.max(span.start), 1), (live.end.min(span.end), -1)]);
            }
        }
        edges.sort_by_key(|&(at, change)| (at, -change));
        let (mut millijoules, mut before, mut tenants) = (0.0, meter.total_at(span.start)?, 1);
        for (at, change) in edges {
            let total = meter.total_at(at)?;
            millijoules += (total - before) / f64::from(tenants);
            (before, tenants) = (total, tenants + change);
        }
        Some(millijoules / 1000.0)
    }
}

impl Meter {
    /// On the line through the two nearest readings.
    fn total_at(&self, at: Timestamp) -> Option<f64> {
        let next =
            self.readings.partition_point(|&(read, _)| read < at).max(1).min(self.readings.len().checked_sub(1)?);
        let ((from, before), (until, after)) = (self.readings[next.checked_sub(1)?], self.readings[next]);
        let passed = at.since(from).as_secs_f64() - from.since(at).as_secs_f64();
        (from < at + FRESH && at < until + FRESH)
            .then(|| before + (after - before) * passed / until.since(from).as_secs_f64())
    }
}
