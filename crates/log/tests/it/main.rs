mod conformance;
mod damage;
mod disk_faults;
mod opening;
mod power_loss;
mod reading;
mod retention;
mod rig;
