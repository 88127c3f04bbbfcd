//! How a generated operator chooses an ingress.

use crate::scenario::Action;
use crate::scenario::generator::Generator;

pub(crate) fn ingress(generator: &mut Generator) {
    let name = generator.dice.pick(&generator.deployed).name.clone();
    generator.add(0, Action::Ingress { name });
}
