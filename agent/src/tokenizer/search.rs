//! Loading tokenizers, and the search for those that servers name on their command lines.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use tokenprobe_analysis::Pid;
use tracing::{info, warn};

use super::find::{Definition, Place, ServerModel};
use super::worker::Tokenizer;
use crate::export::printable;
use crate::target::proc;

/// Of those found on servers. Each is a process that holds a vocabulary.
const MAX_FOUND: usize = 8;

/// What came of trying one tokenizer, for the log or for `doctor`.
pub(crate) struct Verdict {
    pub(crate) is_whole: bool,
    pub(crate) detail: String,
}

impl Verdict {
    pub(super) fn new(name: &str, loaded: &Result<Arc<Tokenizer>>) -> Self {
        let trouble = loaded.as_ref().map(|tokenizer| &tokenizer.template_trouble);
        let detail = match trouble {
            Ok(None) => format!("counting tokens with {name}"),
            Ok(Some(why)) => format!("counting tokens with {name}, but not the prompts of chats: {why}"),
            Err(why) => format!(
                "cannot count tokens with {name}: {why:#}; give --tokenizer the model's folder, with its \
                 tokenizer.json and tokenizer_config.json. Until then, streams that carry no counts are estimated"
            ),
        };
        Self { is_whole: matches!(trouble, Ok(None)), detail: printable(&detail) }
    }

    pub(super) fn log(self) {
        if self.is_whole { info!("{}", self.detail) } else { warn!("{}", self.detail) }
    }
}

/// The tokenizers in use, by their content, so that replicas of a model share one.
#[derive(Default)]
pub(super) struct Loaded {
    hasher: RandomState,
    tokenizers: HashMap<u64, Weak<Tokenizer>>,
}

impl Loaded {
    pub(super) fn start(&mut self, name: &str, definition: Definition, limit: usize) -> Result<Arc<Tokenizer>> {
        let key = self.hasher.hash_one(&definition);
        self.tokenizers.retain(|_, tokenizer| tokenizer.strong_count() > 0);
        if let Some(tokenizer) = self.tokenizers.get(&key).and_then(Weak::upgrade) {
            return Ok(tokenizer);
        }
        ensure!(self.tokenizers.len() < limit, "{limit} other tokenizers of servers are in use, which is the limit");
        let tokenizer = Tokenizer::start(printable(name), definition)?;
        self.tokenizers.insert(key, Arc::downgrade(&tokenizer));
        Ok(tokenizer)
    }
}

#[derive(Default)]
pub(super) struct Search {
    loaded: Loaded,
    servers: HashMap<Pid, Server>,
}

#[derive(Clone)]
struct Server {
    model: ServerModel,
    /// When its model's folder last changed, if that was found.
    changed: Option<SystemTime>,
    tokenizer: Option<Arc<Tokenizer>>,
}

impl Search {
    /// Tells only what is new since the last look.
    pub(super) fn look(&mut self, pids: &[Pid], mut tell: impl FnMut(Verdict)) {
        let before = mem::take(&mut self.servers);
        for &pid in pids {
            // A server that sets its title keeps its tokenizer, and its workers have it too.
            let model = ServerModel::of_process(pid);
            let agrees = |known: &&Server| model.as_ref().is_none_or(|model| *model == known.model);
            let inherited = self.parent(pid, &before).filter(agrees);
            let known = before.get(&pid).filter(agrees);
            let server = match (inherited, model.as_ref()) {
                (None, Some(model)) => Some(self.examine(pid, model, known, &mut tell)),
                _ => inherited.or(known).cloned(),
            };
            self.servers.extend(server.map(|server| (pid, server)));
        }
    }

    pub(super) fn found(&self) -> HashMap<Pid, Arc<Tokenizer>> {
        self.servers.iter().filter_map(|(&pid, server)| Some((pid, server.tokenizer.clone()?))).collect()
    }

    fn parent<'a>(&'a self, pid: Pid, before: &'a HashMap<Pid, Server>) -> Option<&'a Server> {
        if self.servers.is_empty() && before.is_empty() {
            return None;
        }
        let parent = Pid(proc(pid).ok()?.stat().ok()?.ppid.cast_unsigned());
        self.servers.get(&parent).or(before.get(&parent))
    }

    fn examine(
        &mut self,
        pid: Pid,
        model: &ServerModel,
        known: Option<&Server>,
        mut tell: impl FnMut(Verdict),
    ) -> Server {
        let is_whole = |known: &&Server| known.tokenizer.as_ref().is_some_and(|it| it.template_trouble.is_none());
        if let Some(known) = known.filter(is_whole) {
            return known.clone();
        }
        // What was missing may have been downloading.
        let place = model.locate(pid);
        let changed = place.as_ref().ok().and_then(Place::changed);
        if let Some(known) = known.filter(|known| changed.is_none() || known.changed == changed) {
            return known.clone();
        }
        let name = format!("{:?} of process {pid}", place.as_ref().map_or(model.name.as_ref(), |place| &*place.path));
        let tokenizer = place.and_then(|place| self.loaded.start(&name, model.read(&place)?, MAX_FOUND));
        tell(Verdict::new(&name, &tokenizer));
        Server { model: model.clone(), changed, tokenizer: tokenizer.ok() }
    }
}
