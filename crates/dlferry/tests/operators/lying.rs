//! What the attribute writes is safe code, so anyone could write it wrongly.

use std::marker::PhantomData;

use dlferry::__private::op::{
    Body, Callable, Constant, Definition, Form, FormList, Function, Gradient, Instance,
    MOST_PARAMETERS, Outline, ScalarValue, call, callable,
};
use dlferry::{DType, Error, ErrorKind, Operator, Result, Tensor};

use crate::trace;

/// It claims the parameters of `trace`, and takes the list `L`.
struct Lying<L>(PhantomData<L>);

impl<L: FormList<i32>> Body<i32> for Lying<L> {
    const FORMS: &'static [Form] = <trace as Body<i32>>::FORMS;
    const OUTLINES: [Outline; MOST_PARAMETERS] = <trace as Body<i32>>::OUTLINES;

    fn with_scalars(_: &[ScalarValue]) -> impl Callable<i32, List: FormList<i32>, Error = Error> {
        callable::<i32, L, _>(|_| Ok(()))
    }
}

type Two<A, B> = (Constant<A>, (Constant<B>, ()));

fn outcome<L: FormList<i32>>() -> Result<[Tensor; 1]> {
    let instances = const { &[Instance::of::<Lying<L>, i32>(Some(DType::INT32))] };
    let forward = Function { instances, ..trace::DEFINITION.forward };
    let definition = Definition { forward, gradient: Gradient::Missing, ..*trace::DEFINITION };
    call(&definition, &[Some(&Tensor::zeros([2, 2], DType::INT32)?)], &[])
}

#[test]
fn a_body_that_belies_its_forms_is_stopped() {
    assert!(outcome::<Two<&[i32], &mut i32>>().is_ok());
    let lies = [
        outcome::<()>,
        outcome::<(Constant<&[i32]>, ())>,
        outcome::<Two<&mut [i32], &mut i32>>,
        outcome::<Two<&[i32], &i32>>,
        outcome::<Two<&[i64], &mut i32>>,
        outcome::<Two<&[i32], &mut [i32; 2]>>,
    ];
    for lie in lies {
        assert_eq!(lie().unwrap_err().kind(), ErrorKind::Shape);
    }
}
