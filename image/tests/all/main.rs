//! Layers and registries that misbehave. Those that others have made are in `moorline-tests`.

#[cfg(target_os = "linux")]
mod layers;
mod registry;
