//! Moorline as its users run it: real processes, sockets and files. One binary, to link only once.

mod backup;
mod cli;
mod contract;
mod controllers;
mod crashes;
mod failover;
mod files;
mod history;
mod keeper;
mod library;
mod namespaces;
mod peer_watch;
mod placement;
mod restarts;
mod seeds;
mod state_dir;
mod supervision;
mod support;
mod trust;
mod updates;
