mod faulty_store;
mod rig;
mod scripted_log;

mod flow;
mod periods;
mod stored_once;
