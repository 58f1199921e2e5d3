"""One time step of a recurrent cell. The recurrence itself is expressed by descriptors."""

from nnet3c.errors import Error
from nnet3c.network.components.base import Component, Formula, create_formula, register_component
from nnet3c.network.expressions import Expr, build_matmul, sigmoid, tanh
from nnet3c.network.rows import Rows, concatenate_expressions, store_expression


@register_component("LstmNonlinearity")
def build_lstm(component: Component) -> Formula:
    if len(component["Params"]) != 3:
        raise Error(f"The field <Params> has {len(component['Params'])} rows; expected 3.")
    input_peephole, forget_peephole, output_peephole = component["Params"]
    widths = [len(input_peephole)] * 5
    if component.get("UseDropout"):
        widths += [1, 1, 1]
    x = Rows(sum(widths))
    input_gate, forget_gate, candidate, output_gate, previous_cell, *masks = x.split_columns(
        *widths
    )
    input_mask, forget_mask, output_mask = masks or (1.0, 1.0, 1.0)
    forget_term = (
        sigmoid(forget_gate + previous_cell * forget_peephole) * forget_mask * previous_cell
    )
    input_term = sigmoid(input_gate + previous_cell * input_peephole) * input_mask * tanh(candidate)
    cell = store_expression(forget_term + input_term).slice_row()
    return create_formula(
        x,
        concatenate_expressions(
            cell, sigmoid(output_gate + cell * output_peephole) * output_mask * tanh(cell)
        ),
    )


def _build_gru_output(update_gate: Expr, preactivation: Expr, previous_cell: Expr) -> Rows:
    hidden = store_expression(tanh(preactivation)).slice_row()
    return concatenate_expressions(hidden, hidden + update_gate * (previous_cell - hidden))


@register_component("GruNonlinearity")
def build_gru(component: Component) -> Formula:
    cell_dim, recurrent_dim = component.get_size("CellDim"), component.get_size("RecurrentDim")
    if len(component["w_h"]) != cell_dim:
        raise Error(f"The field <w_h> has {len(component['w_h'])} rows; expected {cell_dim}.")
    widths = [cell_dim, recurrent_dim, cell_dim, cell_dim]
    if recurrent_dim != cell_dim:
        widths.append(recurrent_dim)
    x = Rows(sum(widths))
    update_gate, reset_gate, hidden_input, previous_cell, *projections = x.split_columns(*widths)
    gated_state = store_expression(reset_gate * (projections[0] if projections else previous_cell))
    recurrence = store_expression(
        build_matmul(component["w_h"], gated_state.slice_row())
    ).slice_row()
    return create_formula(
        x, _build_gru_output(update_gate, hidden_input + recurrence, previous_cell)
    )


@register_component("OutputGruNonlinearity")
def build_output_gru(component: Component) -> Formula:
    cell_dim = component.get_size("CellDim")
    x = Rows(3 * cell_dim)
    update_gate, hidden_input, previous_cell = x.split_columns(cell_dim, cell_dim, cell_dim)
    return create_formula(
        x,
        _build_gru_output(
            update_gate,
            hidden_input + previous_cell * component.get_vector("w_h", cell_dim),
            previous_cell,
        ),
    )
