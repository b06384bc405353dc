# mypy: disable-error-code="import-not-found"
"""Give each environment its model's parameters.

Isaac Lab's solver is MuJoCo-Warp, whose arrays have MuJoCo's names. They are written directly,
because Isaac Lab has no setter for most of them, and its route loses a height field's friction and
moves its lowest point to zero.
"""

import re
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from .stage import Part
from .wire import Arrays


class Tuner:
    def __init__(self, solver: Any, layout: Part, slots: int) -> None:
        self._model, self._data, self._slots = solver.mjw_model, solver.mjw_data, slots
        plain = solver.mj_model
        body = _numbered("b", solver.model.body_label, solver.mjc_body_to_newton)
        geom = _numbered("g", solver.model.shape_label, solver.mjc_geom_to_newton_shape)
        terrain = [geom["id"] for geom in layout["ground"] if geom["kind"] == "hfield"]
        geom |= {geom_id: geom.pop(-1) for geom_id in terrain}
        moving = [link for tree in layout["trees"] for link in tree]
        hinged = [link for link in moving if link["joint"] in ("hinge", "slide")]
        joint = {link["id"]: plain.body_jntadr[body[link["id"]]] for link in hinged}
        # Newton marks the actuators that follow a velocity with negative numbers.
        marks = solver.mjc_actuator_to_newton_idx.numpy() if plain.nu else ()
        motor = {plain.actuator_trnid[i, 0]: i for i, mark in enumerate(marks) if mark >= 0}
        indices_by_kind = {
            "body": {link["id"]: body[link["id"]] for link in moving},
            "geom": geom,
            "jnt": {link["joint_id"]: joint[link["id"]] for link in hinged},
            "qpos": {link["position"] - 1: plain.jnt_qposadr[joint[link["id"]]] for link in hinged},
            "dof": {
                link["dof"] + axis: plain.body_dofadr[body[link["id"]]] + axis
                for link in moving
                for axis in range(plain.body_dofnum[body[link["id"]]])
            },
            "actuator": {
                link["actuator"]: motor[joint[link["id"]]]
                for link in hinged
                if link["actuator"] is not None
            },
        }
        self._indices = {
            kind: (list(indices), list(indices.values()))
            for kind, indices in indices_by_kind.items()
        }
        self._terrain = [geom[geom_id] for geom_id in terrain]
        self._model.actuator_gainprm.zero_()
        self._model.actuator_biasprm.zero_()
        for name, values in layout["shared"].items():
            self._write(name, np.array(values), each_slot=False)
        self._keep_pairs({frozenset(geom[geom_id] for geom_id in pair) for pair in layout["pairs"]})

    def apply(self, parameters: Arrays) -> None:
        """Each array has one row for each distinct model, and `model` says which a slot has."""
        which, model = parameters["model"], self._model
        for name, values in parameters.items():
            if _kind(name) in self._indices:
                self._write(name, values[which], each_slot=True)
        _replace(model.opt, "gravity", parameters["gravity"][which])
        _replace(model.stat, "meaninertia", parameters["meaninertia"][which])
        if self._terrain:
            self._lay_terrain(parameters, which)

    def is_crowded(self) -> bool:
        """MuJoCo-Warp drops the contacts for which it has no room, and goes on."""
        data = self._data
        return bool(data.nacon.numpy()[0] > data.naconmax or data.nefc.numpy().max() > data.njmax)

    def _write(self, name: str, values: NDArray[Any], *, each_slot: bool) -> None:
        theirs, ours = self._indices[_kind(name)]
        if not theirs:
            return
        if each_slot:
            self._set(self._model, name, ours, values[:, theirs])
        else:
            whole = getattr(self._model, name).numpy().copy()
            whole[ours] = values[theirs]
            _replace(self._model, name, whole)

    def _set(self, owner: Any, name: str, columns: list[int], values: NDArray[Any]) -> None:
        whole = getattr(owner, name).numpy()
        whole = np.broadcast_to(whole, (self._slots, *whole.shape[1:])).copy()
        whole[:, columns] = values.reshape(whole[:, columns].shape)
        _replace(owner, name, whole)

    def _lay_terrain(self, parameters: Arrays, which: NDArray[Any]) -> None:
        model, heights = self._model, parameters["terrain_heights"]
        count, rows, columns = heights.shape
        _replace(model, "hfield_data", heights.ravel())
        _replace(model, "hfield_size", parameters["terrain_extent"])
        _replace(model, "hfield_nrow", np.full(count, rows))
        _replace(model, "hfield_ncol", np.full(count, columns))
        _replace(model, "hfield_adr", np.arange(count) * rows * columns)
        self._set(model, "geom_dataid", self._terrain, which)
        for name in "size", "rbound", "aabb", "pos", "quat":
            self._set(model, f"geom_{name}", self._terrain, parameters[f"terrain_{name}"][which])
        for name in "xpos", "xmat":  # which are worked out only once for what cannot move
            values = parameters[f"terrain_{name}"][which]
            self._set(self._data, f"geom_{name}", self._terrain, values)

    def _keep_pairs(self, colliding: set[frozenset[int]]) -> None:
        """USD has no place for MuJoCo's collision masks."""
        model = self._model
        pairs, ids = model.nxn_geom_pair_filtered.numpy(), model.nxn_pairid_filtered.numpy()
        kept = [i for i, pair in enumerate(pairs) if frozenset(pair) in colliding]
        if len(kept) != len(colliding):
            raise ValueError(f"it tests {len(kept)} of the {len(colliding)} pairs that can collide")
        if len(kept) < len(pairs):
            _replace(model, "nxn_geom_pair_filtered", pairs[kept])
            _replace(model, "nxn_pairid_filtered", ids[kept])
            model.opt.broadphase = type(model.opt.broadphase).NXN  # the one that reads this list


def _kind(name: str) -> str:
    return name.partition("_")[0].rstrip("0")


def _numbered(letter: str, labels: list[str], table: Any) -> dict[int, int]:
    """The solver's index for each of our numbers. A height field loses its prim's name."""
    indices = {}
    for ours, newtons in enumerate(table.numpy()[0]):
        if newtons >= 0:
            match = re.search(rf"/{letter}(\d+)$", labels[newtons])
            indices[int(match[1]) if match else -1] = ours
    return indices


def _replace(owner: Any, name: str, values: NDArray[Any]) -> None:
    old = getattr(owner, name)
    values = np.ascontiguousarray(values, dtype=old.numpy().dtype)
    if values.shape == old.numpy().shape:
        old.assign(values)
    else:
        setattr(owner, name, wp.array(values, dtype=old.dtype, device=old.device))
