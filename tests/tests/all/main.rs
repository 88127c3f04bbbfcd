//! Moorline as its users run it: real processes, sockets and files. One binary, to link only once.

mod backup;
mod cli;
mod contract;
mod controllers;
mod crashes;
mod failover;
mod files;
mod history;
mod interop;
mod joining;
mod keeper;
mod library;
mod namespaces;
mod peer_watch;
mod placement;
mod reach;
mod restarts;
mod secrets;
mod seeds;
mod services;
mod state_dir;
mod supervision;
mod support;
mod trust;
mod updates;
mod volumes;
