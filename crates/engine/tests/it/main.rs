mod faulty_store;
mod rig;
mod scripted_log;

mod flow;
mod periods;
mod power_loss;
mod stored_once;
