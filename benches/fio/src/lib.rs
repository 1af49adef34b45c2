//! The library behind the fio engine. `engine.c` is fio's side of it, and `docs/fio.md` its manual.
//!
//! This crate is internal to shunt, and may change in any release.
//!
//! fio sets every job up in its first process, where a job only learns its size and whom it shares with. It
//! then starts each in a thread or a child process, where the job takes a queue of a target or a drive.

mod device;
mod drive;
mod ffi;
mod job;
mod settings;
mod share;
mod target;
