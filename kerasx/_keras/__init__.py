"""Every private name of Keras that kerasx relies on, by subject.

`tests/test_keras.py` holds Keras to each of them, and `_checks.py` does so at run time.
"""

from kerasx._keras._checks import Undo, shadow, unsupported

try:
    from kerasx._keras._callbacks import (
        defers_batches,
        file_exists,
        implements,
        infer_mode,
        is_remote,
        open_file,
        plain_logs,
        plain_model,
        plumbing,
        print_message,
        wait_for_deferred,
        without_deferring,
    )
    from kerasx._keras._epoch_loop import (
        Epoch,
        EpochLoop,
        Execution,
        is_endless,
        map_parts,
        numpy_batches,
    )
    from kerasx._keras._graph import calls_in
    from kerasx._keras._layers import (
        given_arguments,
        has_own_build,
        is_graph,
        name_scope,
        own_trainable_weights,
        own_variables,
        save_and_load,
        set_own_trainable,
        snake_case,
        sublayers,
    )
    from kerasx._keras._optimizer_steps import SteppedOptimizer
    from kerasx._keras._optimizers import (
        given_learning_rate,
        inner_optimizers,
        is_spared_decay,
        optimized_variables,
        own_optimizer_variables,
        settable_learning_rate,
        slots_by_kind,
        track_optimizer_variable,
        unbuild_optimizer,
        use_as_learning_rate,
    )
    from kerasx._keras._own_step import (
        BuildsItself,
        FunctionalModel,
        LowerIsBetter,
        are_inputs_and_outputs,
        compiled_loss,
        compiled_metrics,
        forget_compiled_objectives,
        is_bookkeeping,
        is_higher_better,
        loss_from,
        loss_tracker,
        mark_built,
        mark_higher_is_better,
        mark_lower_is_better,
        metric_from,
        metrics_in_attributes,
        metrics_of_submodels,
        track_layer_variable,
    )
    from kerasx._keras._random import (
        draws_in_graph,
        global_seed,
        global_seed_state,
        shift_tf_seed,
        tf_global_generator,
        tf_operation_seeds,
    )
    from kerasx._keras._running_fit import (
        RunningFit,
        calling_loop,
        calling_trainer,
        is_called_as_compiled_loss,
        is_left_to_keras,
        lists_being_set_up,
        running_fit,
    )
    from kerasx._keras._saving import SavedModelParts
    from kerasx._keras._scopes import (
        current_scope,
        divided,
        get_mask,
        is_in_model_call,
        is_inferring_shapes,
        match_ranks,
        outside_traces,
        scope_values,
        set_mask,
        undivided,
    )
    from kerasx._keras._step_arguments import add_step_argument, argument_for
    from kerasx._keras._tensorboard import RedirectedTensorBoard
    from kerasx._keras._tf_data import Pipeline
    from kerasx._keras._train_function import (
        eager_train_function,
        is_step_compiled_first,
        jax_batches_of,
        multiply_rate,
        stored_value,
        without_xla,
    )
    from kerasx._keras._trainer import (
        build_for_batch,
        compilation,
        compile_arguments,
        drop_torch_replication,
        has_tracked_no_loss,
        is_fully_built,
        jax_batches_in,
        keep_assignments,
        keep_loss_unbuilt,
        record_layouts,
        replace_maker,
        replacing_step,
        sync_state,
        wrapping_steps,
    )
    from kerasx._keras._updates import (
        Updates,
        first_steps,
        rate_factor,
        set_first_steps,
        set_rate_factor,
        with_schedule,
    )
    from kerasx._keras._versions import RELEASE, TORCH_DISTRIBUTES, narrowed, shards_data
except (ImportError, AttributeError) as error:
    raise unsupported(str(error)) from error
