//! The built binary, driven as a user drives it.

mod commands;
mod config;
mod dead_letters;
mod demo;
mod durability;
mod kafka;
mod lifecycle;
mod mongodb;
mod payloads;
mod query;
mod support;
mod trial;
