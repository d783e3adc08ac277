mod accuracy;
mod case;
mod loops;
mod plain;
mod products;
mod random;
mod sums;
