//! Machines with one list of members and one secret form a cluster by themselves, and keep its controllers as listed.

mod charter;
mod member;
mod seating;

pub(crate) use self::charter::Charter;
pub use self::member::MemberConfig;
pub(crate) use self::member::{Belonging, Member, Whereabouts};
pub(crate) use self::seating::{SeatChange, Seating};
