//! The built binary, driven as a user drives it.

mod commands;
mod config;
mod dead_letters;
mod demo;
mod durability;
mod exactly_once;
mod kafka;
mod lifecycle;
mod mongodb;
mod overload;
mod payloads;
mod query;
mod security;
mod support;
mod trial;
