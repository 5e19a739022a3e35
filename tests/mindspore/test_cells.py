import copy

import mindspore as ms
import ml_dtypes
import numpy as np
import pytest
from mindspore import nn, ops

import tevent
import tevent.mindspore
from tests.mindspore.models import Net, batch, copied, weights_of
from tests.runs import every_step
from tevent import modes
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning


def finished(hook):
    hook.close()
    return tevent.create_trial(hook.out_dir)


def gradients_in(trial, step=0):
    names = trial.tensor_names(step=step, regex="^gradient/")
    return {name.removeprefix("gradient/"): trial.tensor(name).value(step) for name in names}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], copied(value), name, strict=True)


def by_name(net, gradients):
    return {f"Net_{path}": value for path, value in zip(weights_of(net), gradients, strict=True)}


class GradWrapper(nn.Cell):
    """As MindSpore's tutorials write it."""

    def __init__(self, net, **options):
        super().__init__()
        self.net, self.grad = net, ops.GradOperation(**options)
        self.weights = ms.ParameterTuple(net.trainable_params())

    def construct(self, *inputs):
        return self.grad(self.net, self.weights)(*inputs)


def test_get_all_gives_input_gradients_under_the_inputs_names(hook, rng):
    net, loss = Net(), nn.MSELoss()
    hook.register_cell(net)
    hook.register_loss(loss)
    wrapper = GradWrapper(nn.WithLossCell(net, loss), get_all=True, get_by_list=True)
    (of_x, of_y), of_weights = wrapper(*batch(rng))
    expected = {"Net_input_0": of_x, "MSELoss_input_1": of_y, **by_name(net, of_weights)}
    assert_same(gradients_in(finished(hook)), expected)


def test_the_sens_argument_is_no_input(hook, rng):
    hook.register_cell(net := Net())
    (of_x,) = ops.GradOperation(get_all=True, sens_param=True)(net)(*batch(rng))
    assert_same(gradients_in(finished(hook)), {"Net_input_0": of_x})


def test_positions_in_any_order_with_one_weight_and_an_auxiliary_result(hook, rng):
    hook.register_cell(net := Net())

    def forward(factor, x, y):
        return (net(x) * y).sum() * factor, y

    differentiate = ms.value_and_grad(forward, (2, 1), net.fc2.bias, has_aux=True)
    _, ((of_y, of_x), of_bias) = differentiate(3, *batch(rng))
    expected = {"input_2": of_y, "Net_input_0": of_x, "Net_fc2.bias": of_bias}
    assert_same(gradients_in(finished(hook)), expected)


def test_a_list_of_weights_is_needed_to_name_their_gradients(hook, rng):
    hook.register_cell(net := Net())
    with pytest.warns(TeventWarning, match="given no list of weights"):
        ops.GradOperation(get_by_list=True)(net)(batch(rng)[0])
    assert gradients_in(finished(hook)) == {}


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_adds_no_steps_and_no_rows(hook, rng, reentrant):
    hook.register_cell(net := Net())
    net.recompute(use_reentrant=reentrant)
    gradients = ms.grad(lambda x: net(x).sum(), None, net.trainable_params())(batch(rng)[0])
    trial = finished(hook)
    assert trial.steps() == [0]
    assert trial.tensor_names(regex="^fc1_") == ["fc1_input_0", "fc1_output_0"]
    assert_same(gradients_in(trial), by_name(net, gradients))


def test_a_loss_scale_is_divided_out(hook, rng):
    net, scaler, x = Net(), ms.amp.StaticLossScaler(1024), batch(rng)[0]
    plain = ms.grad(lambda x: net(x).sum(), None, net.trainable_params())(x)
    hook.register_cell(net)
    hook.register_loss_scaler(scaler)
    ms.grad(lambda x: scaler.scale(net(x).sum()), None, net.trainable_params())(x)
    trial = finished(hook)
    assert_same(gradients_in(trial), by_name(net, plain))
    assert trial.tensor("scalar/loss_scale").value(0) == 1024


def test_a_forward_pass_that_the_gradient_reuses_is_one_step(hook, rng):
    hook.register_cell(net := Net().set_grad())
    differentiate = ops.GradOperation(get_by_list=True)(net, net.trainable_params())
    for _ in range(2):
        net(x := batch(rng)[0])
        differentiate(x)
    assert finished(hook).tensor("gradient/Net_fc1.bias").steps() == [0, 1]


def test_a_registered_cell_that_differentiates_is_one_step(hook, rng):
    hook.register_cell(wrapper := GradWrapper(Net(), get_by_list=True))
    wrapper(batch(rng)[0])
    assert finished(hook).steps() == [0]


def test_the_sens_of_a_training_cell_is_divided_out(hook, rng):
    hook.register_cell(net := Net())
    optimizer = nn.SGD(net.trainable_params(), 1.0, loss_scale=128.0)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer, sens=128.0)
    before = copied(net.fc2.bias)
    step(*batch(rng))
    trial = finished(hook)
    assert (trial.steps(), trial.tensor("scalar/loss_scale").value(0)) == ([0], 128)
    change = before - copied(net.fc2.bias)
    np.testing.assert_allclose(gradients_in(trial)["Net_fc2.bias"], change, atol=1e-6)


def test_a_training_cell_knows_its_scale_better_than_its_manager(hook, rng):
    class OnCpu(nn.TrainOneStepWithLossScaleCell):
        """MindSpore's own checks for overflow with an operator that the CPU lacks."""

        def construct(self, x):
            return self.grad(self.network, self.weights)(x, ops.ones((4, 2)) * self.scale_sense)

    net, manager, x = Net(), ms.amp.DynamicLossScaleManager(1024), batch(rng)[0]
    plain = ms.grad(net, None, net.trainable_params())(x)
    step = OnCpu(net, nn.SGD(net.trainable_params()), manager.get_update_cell())
    step.set_sense_scale(ms.Tensor(64.0))
    hook.register_cell(net)
    hook.register_loss_scaler(manager)
    step(x)
    assert_same(gradients_in(finished(hook)), by_name(net, plain))


def test_a_gradient_of_gradients_is_one_step(hook, rng):
    hook.register_cell(net := nn.Dense(3, 1))
    inner = ms.grad(lambda x: (net(x) ** 2).sum(), None, net.weight)
    outer = ms.grad(lambda x: (inner(x) ** 2).sum(), None, net.weight)
    gradients = [outer(batch(rng)[0]) for _ in range(2)]
    trial = finished(hook)
    assert trial.steps() == [0, 1]
    assert_same(gradients_in(trial, 1), {"Dense_weight": gradients[1]})


def test_two_networks_of_one_class_in_explicit_steps(hook, rng):
    first, second, x = Net(), Net(), batch(rng)[0]
    hook.register_cell(first)
    hook.register_cell(second)
    hook.begin_step()
    outputs = [first(x), second(x), second(x=x * 2)]
    hook.record_tensor_value("hinge_loss", outputs[0].sum())
    trial = finished(hook)
    assert trial.steps() == [0]
    names = ["fc2_output_0", "Net2.fc2_output_0", "Net2_output_1"]
    assert_same(
        {n: trial.tensor(n).value(0) for n in names}, dict(zip(names, outputs, strict=True))
    )
    assert (trial.tensor("Net2_input_1").value(0) == copied(x * 2)).all()
    assert (trial.tensor("Net2_fc1.bias").value(0) == copied(second.fc1.bias)).all()
    assert trial.tensor_names(collection="losses") == ["hinge_loss_output_0"]


def test_a_collection_selects_a_cell_and_any_cell_may_be_a_loss(out_dir, rng):
    hook = every_step(out_dir, tevent.mindspore.Hook, include_collections="inner")
    net, loss = Net(), nn.SoftmaxCrossEntropyWithLogits()
    hook.get_collection("inner").add_module_tensors(net.act, inputs=True)
    hook.register_cell(net)
    hook.register_cell(loss)
    x, y = batch(rng)
    loss(net(x), y)
    names = ["SoftmaxCrossEntropyWithLogits_output_0", "act_input_0", "act_output_0"]
    assert finished(hook).tensor_names() == names


def test_copies_record_nothing_and_a_failed_call_does_no_harm(hook, rng):
    hook.register_cell(net := Net())
    x = batch(rng)[0]
    copy.deepcopy(net)(x)
    with pytest.raises(TypeError):
        net(x, x)
    net(x)
    assert finished(hook).tensor("Net_output_0").steps() == [1]


def test_bfloat16_and_views(hook):
    array = np.array([[1e30, -1e-30, 2], [3, 4, 5]], np.float32).astype(ml_dtypes.bfloat16)
    tensor = ms.Tensor(array.astype(np.float32))
    hook.begin_step()
    hook.save_tensors({"narrow": tensor.astype(ms.bfloat16), "view": tensor.T[1:]})
    trial = finished(hook)
    narrow = trial.tensor("narrow").value(0)
    assert (narrow.dtype, narrow.tobytes()) == (array.dtype, array.tobytes())
    assert (trial.tensor("view").value(0) == array.astype(np.float32).T[1:]).all()


def test_a_hook_changes_no_random_number(hook):
    def trained(hook):
        with tevent.seeded(3):
            net = nn.SequentialCell(nn.Dense(3, 8), nn.Dropout(p=0.5), nn.Dense(8, 1)).set_train()
            if hook:
                hook.register_cell(net)
            return copied(net(ops.ones((16, 3))))

    assert (trained(None) == trained(hook)).all()


def test_bad_arguments_are_named(hook):
    with pytest.raises(SMDebugTypeError, match="expected a mindspore.nn.Cell"):
        hook.register_cell(ops.relu)
    with pytest.raises(SMDebugTypeError, match="must be a mindspore.Tensor, not a float"):
        hook.record_tensor_value("loss", 1.0)
    with pytest.raises(SMDebugTypeError, match="expected a LossScaler"):
        hook.register_loss_scaler(1024)
    weights = Net().trainable_params()
    with pytest.raises(SMDebugValueError, match="do not fit"):
        hook.record_gradients(weights, weights[::-1])
    with pytest.raises(SMDebugValueError, match="none of these weights"):
        hook.record_gradients(weights, weights)


class TestCompiled:
    def test_a_compiled_forward_function_gives_steps_parameters_and_gradients(self, hook, rng):
        hook.register_cell(net := Net())

        @ms.jit
        def forward(x):
            return net(x).sum()

        differentiate = ms.grad(forward, None, net.trainable_params())
        differentiate(batch(rng)[0])
        with pytest.warns(TeventWarning, match="^the inputs and outputs of inner cells are not"):
            gradients = differentiate(batch(rng)[0])
        trial = finished(hook)
        assert trial.tensor("Net_fc1.weight").steps() == [0, 1]
        assert_same(gradients_in(trial, 1), by_name(net, gradients))

    def test_a_loss_that_is_compiled_after_the_first_step_is_reported(self, out_dir, rng):
        hook = every_step(out_dir, tevent.mindspore.Hook, include_collections="weights")
        hook.register_cell(net := Net())
        hook.register_loss(loss := nn.MSELoss())

        def forward(x, y):
            return loss(net(x), y)

        for function in forward, ms.jit(forward):
            ms.grad(function, None, net.trainable_params())(*batch(rng))
        with pytest.warns(TeventWarning, match="^losses are not recorded.*record_tensor_value"):
            hook.close()

    def test_an_eager_evaluation_does_not_swallow_the_next_compiled_step(self, out_dir, rng):
        hook = every_step(out_dir, tevent.mindspore.Hook, include_collections="gradients")
        hook.register_cell(net := Net())

        @ms.jit
        def forward(x):
            return net(x).sum()

        train = ms.grad(forward, None, net.trainable_params())
        for mode, function in [(modes.TRAIN, train), (modes.EVAL, net)] * 2:
            hook.set_mode(mode)
            function(batch(rng)[0])
        trial = finished(hook)
        assert (
            list(map(trial.mode, trial.tensor("gradient/Net_fc1.bias").steps()))
            == [modes.TRAIN] * 2
        )

    def test_a_compiled_construct_method_hides_only_the_inner_cells(self, hook, rng):
        class Compiled(Net):
            @ms.jit
            def construct(self, x):
                return self.fc2(self.fc1(x))

        hook.register_cell(net := Compiled())
        output, gradient = ms.value_and_grad(net, None, net.fc1.bias)(batch(rng)[0])
        with pytest.warns(TeventWarning, match="^the inputs and outputs of inner cells are not"):
            trial = finished(hook)
        assert (trial.tensor("Compiled_output_0").value(0) == copied(output)).all()
        assert_same(gradients_in(trial), {"Compiled_fc1.bias": gradient})

    @pytest.mark.parametrize("evaluates", [False, True])
    def test_a_network_that_is_never_seen_in_training_is_reported(self, hook, rng, evaluates):
        hook.register_cell(net := Net())

        @ms.jit
        def forward(x):
            return net(x)

        hook.set_mode(modes.TRAIN if evaluates else modes.GLOBAL)
        forward(batch(rng)[0])
        if evaluates:
            hook.set_mode(modes.EVAL)
            net(batch(rng)[0])
        with pytest.warns(TeventWarning, match="no call of Net was seen.*begin_step"):
            hook.close()

    def test_graph_mode_with_the_gradients_handed_over(self, graph_mode, out_dir, rng):
        names = ["weights", "gradients"]
        hook = every_step(out_dir, tevent.mindspore.Hook, include_collections=names)
        hook.register_cell(net := Net())
        hook.begin_step()
        gradients = GradWrapper(net, get_by_list=True)(batch(rng)[0])
        hook.record_gradients(net.trainable_params(), gradients)
        assert_same(gradients_in(finished(hook)), by_name(net, gradients))

    def test_graph_mode_shows_a_network_that_the_script_calls(self, graph_mode, hook, rng):
        hook.register_cell(net := Net())
        hook.set_mode(modes.PREDICT)
        output = net(batch(rng)[0])
        with pytest.warns(TeventWarning, match="^the inputs and outputs of inner cells are not"):
            trial = finished(hook)
        assert (trial.tensor("Net_output_0").value(0) == copied(output)).all()


@pytest.mark.parametrize("hook_class", [tevent.Hook, tevent.mindspore.Hook])
@pytest.mark.parametrize("size", [0, 16])
def test_a_resized_storage_is_not_taken_for_zeros(out_dir, hook_class, size):
    tensor = ms.Tensor(np.ones(1000, np.float32)) * 2
    assert tensor.asnumpy().all()
    tensor.untyped_storage().resize_(size)
    with pytest.warns(TeventWarning, match="'x' is not recorded: its storage"):
        hook_class(out_dir).save_tensor("x", tensor)
    assert tensor.untyped_storage().nbytes() == size


def test_a_parameter_is_not_initialised_by_being_recorded(hook):
    with nn.utils.no_init_parameters():
        layer = nn.Dense(3, 3)
    with pytest.warns(TeventWarning, match="has yet to be initialised"):
        hook.save_tensor("weight", layer.weight)
    assert layer.weight.has_init
