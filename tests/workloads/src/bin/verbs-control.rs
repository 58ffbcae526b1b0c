//! Makes a fixed run of control calls on Soft-RoCE, and prints those that fail, each with its errno.

use rdmatrace_workloads::Device;

fn main() {
    let device = Device::open();
    device.make_and_destroy();
    device.fail();
    device.wait_for_events();
}
