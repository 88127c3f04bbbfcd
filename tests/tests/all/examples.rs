//! The examples check their own outcome. The others are tested with their subjects.

#[path = "../../../plane/examples/edge_fleet.rs"]
mod edge_fleet;

#[path = "../../../plane/examples/gpu_mesh.rs"]
mod gpu_mesh;
#[path = "../../../sim/examples/own_policy.rs"]
mod own_policy;

#[test]
fn the_edge_fleet_loses_a_kiosk_and_gets_it_back() {
    edge_fleet::main().unwrap();
}

#[test]
fn the_gpu_mesh_answers_while_a_host_stops() {
    gpu_mesh::main().unwrap();
}

#[test]
fn the_policy_holds_under_a_crash() {
    own_policy::main().unwrap();
}
