//! Which tokenizer counts for which server and model.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::Result;
use tokenprobe_analysis::Pid;
use tokenprobe_analysis::tap::TextFilter;

use super::TokenizerArgs;
use super::find;
use super::search::{Loaded, Search, Verdict};
use super::worker::Tokenizer;
use crate::target::Selection;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the agent's start waits for the first look: a server's file system can hang.
const FIRST_LOOK: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Shelf {
    /// `None` where the file was unreadable: another model's tokenizer would give wrong counts.
    by_model: HashMap<String, Option<Arc<Tokenizer>>>,
    for_all: Option<Arc<Tokenizer>>,
    by_process: RwLock<HashMap<Pid, Arc<Tokenizer>>>,
}

impl Shelf {
    pub(super) fn pick(&self, pid: Pid, model: Option<&str>) -> Option<Arc<Tokenizer>> {
        let found = || self.by_process.read().unwrap_or_else(PoisonError::into_inner).get(&pid).cloned();
        let named = model.and_then(|model| self.by_model.get(model)).cloned();
        named.unwrap_or_else(|| self.for_all.clone().or_else(found)).filter(|tokenizer| tokenizer.works())
    }

    fn stock(&self, search: &mut Search, pids: &[Pid]) {
        search.look(pids, Verdict::log);
        *self.by_process.write().unwrap_or_else(PoisonError::into_inner) = search.found();
    }
}

pub(super) struct Filter(pub(super) Arc<Shelf>);

impl TextFilter for Filter {
    fn wants_server(&self, pid: Pid) -> bool {
        self.0.by_model.values().flatten().any(|tokenizer| tokenizer.works()) || self.wants_model(pid, None)
    }

    fn wants_model(&self, pid: Pid, model: Option<&str>) -> bool {
        self.0.pick(pid, model).is_some()
    }
}

/// What the agent would count with for this family of processes.
pub(crate) fn survey(args: &TokenizerArgs, family: &[Pid]) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    let shelf = load_named(args, |verdict| verdicts.push(verdict));
    if shelf.for_all.is_none() && !args.is_off() {
        Search::default().look(family, |verdict| verdicts.push(verdict));
    }
    if verdicts.is_empty() {
        let why = if args.is_off() { "it is switched off" } else { "the command line names no Hugging Face model" };
        let detail = format!("none, as {why}: if this server's streams carry no counts, give --tokenizer");
        verdicts.push(Verdict { is_whole: false, detail });
    }
    verdicts
}

fn load_named(args: &TokenizerArgs, mut tell: impl FnMut(Verdict)) -> Shelf {
    let (mut shelf, mut loaded) = (Shelf::default(), Loaded::default());
    for named in args.named() {
        let model = named.model.as_ref().map(|model| format!(" for the model {model:?}")).unwrap_or_default();
        let name = format!("{:?}{model}", named.path);
        let tokenizer = find::named(&named.path).and_then(|definition| loaded.start(&name, definition, usize::MAX));
        tell(Verdict::new(&name, &tokenizer));
        match named.model {
            Some(model) => _ = shelf.by_model.insert(model, tokenizer.ok()),
            None => shelf.for_all = tokenizer.ok(),
        }
    }
    shelf
}

/// Loads the named tokenizers, and keeps looking for those of the selected servers.
pub(crate) struct Finder {
    shelf: Arc<Shelf>,
    selection: Sender<Arc<Selection>>,
}

impl Finder {
    /// Returns when the tokenizers of `pids` are ready, so that no first request goes uncounted.
    pub(crate) fn start(args: &TokenizerArgs, pids: Vec<Pid>) -> Result<Self> {
        let shelf = Arc::new(load_named(args, Verdict::log));
        let (selection, selected) = mpsc::channel::<Arc<Selection>>();
        if shelf.for_all.is_none() && !args.is_off() {
            let ((looking, looked), shelf) = (mpsc::channel::<()>(), Arc::clone(&shelf));
            std::thread::Builder::new().name("find-tokenizers".into()).spawn(move || {
                let mut search = Search::default();
                shelf.stock(&mut search, &pids);
                drop(looking);
                let Ok(selection) = selected.recv() else { return };
                loop {
                    shelf.stock(&mut search, &Vec::from_iter(selection.pids()));
                    std::thread::sleep(LOOK_INTERVAL);
                }
            })?;
            let _ = looked.recv_timeout(FIRST_LOOK);
        }
        Ok(Self { shelf, selection })
    }

    pub(super) fn follow(self, selection: &Arc<Selection>) -> Arc<Shelf> {
        // Nobody listens where the flags have settled it.
        let _ = self.selection.send(Arc::clone(selection));
        self.shelf
    }
}
