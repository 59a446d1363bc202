//! The methods and protocols of the Python class `Tensor`.

mod array_interface;
mod buffer;
mod dlpack;
mod index;
mod methods;
mod table;
mod values;
